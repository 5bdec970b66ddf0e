// Products with transposed weights, as a linear layer has them. Each sum runs along the lanes.
#pragma once

#include "backends/cpu/streaming/scales.h"
#include "backends/cpu/streaming/terms.h"

namespace lazuli::cpu::streaming {
namespace {

constexpr int kBlockColumns = 24;
constexpr int64_t kLongestBlock = 4096;
constexpr int64_t kScalesInColumn = kLongestBlock / kShortestGroup + kLanes;

// A part of some columns, which all the bands use while it is in the cache.
template <typename Element>
struct ColumnBlock {
  const Element* values;
  int64_t stride, first_term, end_term, group;
  const float* scales;  // From the group of the first term on.
  const float* offsets;
};

template <typename Terms, Scaling kScaling, int kColumns, int kRows, typename Element>
void add_columns(Band<kRows> band, const ColumnBlock<Element>& block, int64_t first, float* sums,
                 int64_t sums_stride) {
  constexpr int64_t kStep = kLanes * Terms::kTerms, kSize = sizeof(Element);
  const Element* const values = block.values + first * block.stride;
  const int64_t stride = block.stride, whole = block.end_term / kStep * kStep;
  // Whole columns are fetched in the order of their addresses, in which memory is fastest.
  const bool is_dense = block.end_term - block.first_term == stride;
  const int64_t apart = is_dense ? kCacheLine : stride * kSize,
                advance = is_dense ? kColumns * kCacheLine : kCacheLine;
  int64_t ahead =
      (block.first_term + (kColumns + kBytesAhead / ((block.end_term - block.first_term) * kSize)) * stride) *
      kSize;
  Floats totals[kRows * kColumns]{};
  const auto add = [&](int64_t k, const auto& weights_of) __attribute__((always_inline)) {
    const float* const x = band.at(k / Terms::kTerms);
    Floats weights[kColumns];
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) weights[j] = weights_of(j);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Floats terms = in_register(load(x + i * kRunWords));
#pragma GCC unroll 8
      for (int j = 0; j < kColumns; ++j)
        totals[i * kColumns + j] = Terms::add_products(totals[i * kColumns + j], terms, weights[j]);
    }
    if (kStep * kSize < kCacheLine && k * kSize % kCacheLine != 0) return;
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) fetch_ahead(values, ahead + j * apart);
    ahead += advance;
  };
  int64_t k = block.first_term;
  if constexpr (kScaling == Scaling::kNone) {
    for (; k < whole; k += kStep) add(k, [&](int j) { return Terms::along(values + j * stride + k); });
  } else {
    int64_t end = k - k % block.group;
    for (int64_t group = first * kScalesInColumn; k < whole; ++group) {
      for (end = least(end + block.group, whole); k < end; k += kStep) {
        add(k, [&](int j) {
          const Floats scaled = widened(values + j * stride + k) * block.scales[group + j * kScalesInColumn];
          return kScaling == Scaling::kScale ? scaled : scaled + block.offsets[group + j * kScalesInColumn];
        });
      }
    }
  }
  if (kScaling == Scaling::kNone && k < block.end_term) {
    Element rest[kColumns][kStep]{};
    for (int j = 0; j < kColumns; ++j)
      for (int64_t i = k; i < block.end_term; ++i) rest[j][i - k] = values[j * stride + i];
    add(k, [&](int j) { return Terms::along(rest[j]); });
  }

  constexpr int kCount = kRows * kColumns;
  float flat[kCount + kLanes];
  store(flat, sum_each<least(kCount, kLanes)>(totals));
  if constexpr (kCount > kLanes)
    store(flat + kLanes, sum_each<least(kCount - kLanes, kLanes)>(totals + kLanes));
  if constexpr (kCount > 2 * kLanes)
    store(flat + 2 * kLanes, sum_each<kCount - 2 * kLanes>(totals + 2 * kLanes));
  for (int i = 0; i < kRows; ++i) {
    float* const own = sums + i * sums_stride + first;
    if (block.first_term == 0) {
      __builtin_memcpy(own, flat + i * kColumns, sizeof(float) * kColumns);
    } else {
      for (int j = 0; j < kColumns; ++j) own[j] += flat[i * kColumns + j];
    }
  }
}

template <typename Terms, Scaling kScaling, typename Element>
void multiply_by_columns(const float* packed, int64_t count, const Weights& weights, int64_t first,
                         int64_t end, float* sums, int64_t sums_stride) {
  constexpr int64_t kRoom = kScaling == Scaling::kNone ? 1 : kBlockColumns * kScalesInColumn;
  float scales[kRoom], offsets[kRoom];
  const int64_t longest = least(kCachedWords / band_rows(count) * Terms::kTerms, kLongestBlock);
  const int64_t parts = round_up(weights.depth, longest) / longest;
  const int64_t length = round_up((weights.depth + parts - 1) / parts, kRun);
  for (int64_t k = 0; k < weights.depth; k += length) {
    for (int64_t j = first; j < end; j += kBlockColumns) {
      const int64_t width = least(kBlockColumns, end - j);
      const ColumnBlock<Element> block{static_cast<const Element*>(weights.values.data) + j * weights.stride,
                                       weights.stride,
                                       k,
                                       least(k + length, weights.depth),
                                       weights.group,
                                       scales,
                                       offsets};
      if constexpr (kScaling != Scaling::kNone) {
        const int64_t groups = weights.depth / weights.group, before = k / weights.group;
        const int64_t needed = (block.end_term - 1) / weights.group + 1 - before;
        for (int64_t i = 0; i < width; ++i)
          widen_scales(weights, weights.columns * groups, (j + i) * groups + before, needed,
                       scales + i * kScalesInColumn, offsets + i * kScalesInColumn);
        fetch_scales(weights, (j + width) * groups, width * groups);
      }
      for_each_band<Terms>(packed, count, weights.depth, [&]<int kRows>(Band<kRows> band, int64_t row) {
        // Scales need registers too.
        constexpr int kColumns = kRows < kBandRows                               ? 4
                                 : kScaling != Scaling::kNone && kRegisters < 32 ? 2
                                                                                 : 3;
        float* const own = sums + row * sums_stride + (j - first);
        int64_t done = 0;
        for (; done + kColumns <= width; done += kColumns)
          add_columns<Terms, kScaling, kColumns>(band, block, done, own, sums_stride);
        for (; done < width; ++done) add_columns<Terms, kScaling, 1>(band, block, done, own, sums_stride);
      });
    }
  }
}

}  // namespace
}  // namespace lazuli::cpu::streaming
