// Products with weights that lie row after row, or in panels of int4. Each lane has a sum of its own.
#pragma once

#include "backends/cpu/streaming/scales.h"
#include "backends/cpu/streaming/terms.h"

namespace lazuli::cpu::streaming {
namespace {

// A tile is the columns whose sums stay in the cache while the rows pass by.
constexpr int64_t kWidestTile = 4096;

// Goes through the rows of a tile ahead of their use, in the order of the addresses.
struct Fetcher {
  const void* start;
  int64_t width, stride;  // These are all in bytes.
  int64_t row, within = 0;

  template <int64_t kBytes>
  void fetch() {
#pragma GCC unroll 8
    for (int64_t byte = 0; byte < kBytes; byte += kCacheLine) fetch_ahead(start, row + within + byte);
    within += kBytes;
    if (within < width) return;
    row += stride;
    within = 0;
  }
};

// Some rows of a tile, which share their scales.
template <typename Element>
struct Block {
  const Element* values;
  int64_t first_row, rows, stride;
  const float* scales;
  const float* offsets;
};

template <typename Element>
constexpr bool kIsInt4 = false;
template <>
constexpr bool kIsInt4<Nibbles> = true;

// Adds to the sums of kVectors vectors of columns, which start at element `first` of each row.
template <typename Terms, int kHeight, int kVectors, int kRows, typename Element>
[[gnu::always_inline]] inline void add_strip(Band<kRows> band, const Block<Element>& block,
                                             const Element* values, int64_t stride, int64_t first,
                                             [[maybe_unused]] Fetcher& fetcher, const float* row_sums,
                                             float* sums, int64_t sums_stride) {
  constexpr int64_t kBytes = kVectors * kLanes * sizeof(Element);
  Floats totals[kRows][kVectors]{};
  const float* x = band.at(block.first_row / Terms::kTerms);
#pragma GCC unroll 4
  for (int64_t k = 0; k < (kHeight > 0 ? kHeight : block.rows);
       k += Terms::kTerms, ++x, values += Terms::kTerms * stride) {
    Floats weights[kVectors];
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      if constexpr (!kIsInt4<Element>) {
        weights[j] = Terms::across(values + j * kLanes, stride);
      } else if (j % 2 == 0) {
        Terms::across(values + j / 2 * kLanes, stride, weights[j], weights[j + 1]);
      }
    }
    if constexpr (kIsInt4<Element>) {
      fetch_ahead(values, kBytesAhead);
    } else if constexpr (kHeight == 0 || kRows > 1 || sizeof(Element) < 4) {
      // Only where there is so little to compute is the processor better left to fetch by itself.
      fetcher.fetch<kBytes * Terms::kTerms>();
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const auto word = as<Floats>(load<uint32_t>(x + i * kRunWords) + Bits{});
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) totals[i][j] = Terms::add_products(totals[i][j], word, weights[j]);
    }
  }
#pragma GCC unroll 8
  for (int j = 0; j < kVectors; ++j) {
    const int64_t column = first + (kIsInt4<Element> ? j / 2 * kLanes + j % 2 * stride : j * kLanes);
    const bool may_scale = sizeof(Element) == 1;
    const Floats scale = may_scale && block.scales != nullptr ? load(block.scales + column) : spread(1);
    const Floats offset = may_scale && block.offsets != nullptr ? load(block.offsets + column) : Floats{};
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      float* const place = sums + i * sums_stride + column;
      const Floats sum = load(place) + totals[i][j] * scale;
      store(place, may_scale ? sum + offset * row_sums[i] : sum);
    }
  }
}

// `width` is in elements. kHeight is the block's rows, or 0 for any number.
template <typename Terms, int kHeight, int kRows, typename Element>
void add_block(Band<kRows> band, const Block<Element>& block, int64_t width, float* sums,
               int64_t sums_stride) {
  float row_sums[kRows + kLanes]{};
  if (block.offsets != nullptr) {
    Floats parts[kRows]{};
    const float* const x = band.at(block.first_row / Terms::kTerms);
    for (int64_t word = 0; word < block.rows / Terms::kTerms; word += kLanes) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i)
        parts[i] = Terms::add_products(parts[i], load(x + i * kRunWords + word), Terms::ones());
    }
    store(row_sums, sum_each<kRows>(parts));
  }
  constexpr int kVectors = kRows == kBandRows ? 2 : 4,
                kWidth = kVectors * kLanes / (kIsInt4<Element> ? 2 : 1);
  constexpr int64_t kSize = sizeof(Element);
  Fetcher fetcher{block.values, width * kSize, block.stride * kSize,
                  (block.rows + kBytesAhead / (width * kSize)) * block.stride * kSize};
  int64_t j = 0;
  for (; j + kWidth <= width; j += kWidth)
    add_strip<Terms, kHeight, kVectors>(band, block, block.values + j, block.stride, j, fetcher, row_sums,
                                        sums, sums_stride);
  if constexpr (kIsInt4<Element>) {
    if (j < width)
      add_strip<Terms, kHeight, 2>(band, block, block.values + j, block.stride, j, fetcher, row_sums, sums,
                                   sums_stride);
  } else if (j < width) {
    Element rest[kRunWords * kWidth];
    for (int64_t k = 0; k < block.rows; ++k) {
      __builtin_memset(rest + k * kWidth, 0, kWidth * kSize);
      __builtin_memcpy(rest + k * kWidth, block.values + k * block.stride + j, (width - j) * kSize);
    }
    add_strip<Terms, kHeight, kVectors>(band, block, rest, kWidth, j, fetcher, row_sums, sums, sums_stride);
  }
}

// Wide rows of floats are read a few at a time, by an instruction for each, which the processor can follow.
constexpr int low_height(int rows) { return rows <= 2 ? 4 : 8; }

template <typename Terms, typename Element>
void multiply_by_rows(const float* packed, int64_t count, const Weights& weights, int64_t first, int64_t end,
                      float* sums, int64_t sums_stride) {
  const bool is_scaled = weights.scaling != Scaling::kNone,
             has_offsets = is_scaled && weights.scaling != Scaling::kScale;
  const bool is_low = sizeof(Element) > 1 && end - first > 4 * kStrip;
  // A block lies within a group and a run.
  const int64_t height = is_scaled ? least(weights.group & -weights.group, kRunWords)
                         : is_low  ? low_height(band_rows(count))
                                   : kRunWords;
  const int64_t widest = least(kCachedWords / least(count, kBand) / kStrip * kStrip, kWidestTile),
                tiles = round_up(end - first, widest) / widest;
  const int64_t tile =
      kIsInt4<Element> ? 2 * weights.stride : round_up((end - first + tiles - 1) / tiles, kStrip);
  const int64_t all_groups = is_scaled ? weights.depth / weights.group * weights.columns : 0;
  float scales[kWidestTile], offsets[kWidestTile];
  for (int64_t j = first; j < end; j += tile) {
    const int64_t columns = least(tile, end - j), room = round_up(columns, kStrip);
    float* const own = sums + (j - first);
    const int64_t cleared = kIsInt4<Element> ? columns : room;
    for_each_band<Terms>(packed, count, weights.depth, [&]<int kRows>(Band<kRows> /*band*/, int64_t row) {
      for (int64_t i = row; i < row + kRows; ++i) __builtin_memset(own + i * sums_stride, 0, 4 * cleared);
    });
    for (int64_t i = columns; i < cleared; ++i) scales[i] = offsets[i] = 0;
    const Element* const values =
        static_cast<const Element*>(weights.values.data) + (kIsInt4<Element> ? j / 2 * weights.depth : j);
    for (int64_t k = 0, next_group = 0, scale = j; k < weights.depth; k += height) {
      if (is_scaled && k == next_group) {
        widen_scales(weights, all_groups, scale, columns, scales, offsets);
        fetch_scales(weights, scale + (kIsInt4<Element> ? tile : weights.columns), columns);
        next_group += weights.group;
        scale += weights.columns;
      }
      const Block<Element> block{values + k * weights.stride,      k,
                                 least(height, weights.depth - k), weights.stride,
                                 is_scaled ? scales : nullptr,     has_offsets ? offsets : nullptr};
      for_each_band<Terms>(packed, count, weights.depth, [&]<int kRows>(Band<kRows> band, int64_t row) {
        constexpr int kLow = sizeof(Element) > 1 ? low_height(kRows) : 0;
        const auto add =
            block.rows == kLow ? add_block<Terms, kLow, kRows, Element> : add_block<Terms, 0, kRows, Element>;
        add(band, block, kIsInt4<Element> ? weights.stride : columns, own + row * sums_stride, sums_stride);
      });
    }
  }
}

}  // namespace
}  // namespace lazuli::cpu::streaming
