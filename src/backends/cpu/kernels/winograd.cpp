// 3 x 3 convolutions by Winograd's F(2 x 2, 3 x 3), which takes 16 multiplications for four pixels in place
// of 36. Its transforms only add and halve, so its error is that of the direct form; larger tiles' is not.
#include <algorithm>
#include <atomic>
#include <bit>

#include "backends/cpu/dense/transpose.h"
#include "backends/cpu/kernels/images.h"
#include "backends/cpu/kernels/scratch.h"

namespace lazuli::cpu {
namespace {

using dense::kWidestVector;

constexpr int64_t kPlanes = 16, kTaps = 9;
// The transformed filter is read once for so many tiles, or for more if those fit in the cache.
constexpr int64_t kFewestTiles = 48, kCachedFloats = 48 << 10;

template <size_t kSize>
using Line = std::array<float, kSize>;

constexpr auto kOfInput = [](const Line<4>& d) {
  return Line<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
};
constexpr auto kOfFilter = [](const Line<3>& g) {
  return Line<4>{g[0], (g[0] + g[2] + g[1]) / 2, (g[0] + g[2] - g[1]) / 2, g[2]};
};
constexpr auto kToOutput = [](const Line<4>& m) { return Line<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; };
// The transposes of the last two, for the filter's gradient.
constexpr auto kOfOutput = [](const Line<2>& y) { return Line<4>{y[0], y[0] + y[1], y[0] - y[1], -y[1]}; };
constexpr auto kToFilter = [](const Line<4>& u) {
  return Line<3>{u[0] + (u[1] + u[2]) / 2, (u[1] - u[2]) / 2, (u[1] + u[2]) / 2 + u[3]};
};

// For each channel, applies `line` down and across a square. `from(i, j)` and `to(i, j)` give a pixel's
// channels. Returns whether all that it wrote is finite, if it is asked to.
template <size_t kFrom, size_t kTo, bool kChecks = false>
bool transform(const auto& line, int64_t channels, const auto& from, const auto& to) {
  constexpr uint32_t kExponent = 0x7f800000;
  std::array<const float*, kFrom * kFrom> sources;
  std::array<float*, kTo * kTo> targets;
#pragma GCC unroll 16
  for (size_t i = 0; i < sources.size(); ++i) sources[i] = from(i / kFrom, i % kFrom);
#pragma GCC unroll 16
  for (size_t i = 0; i < targets.size(); ++i) targets[i] = to(i / kTo, i % kTo);
  uint32_t highest = 0;
#pragma GCC ivdep
  for (int64_t channel = 0; channel < channels / kWidestVector * kWidestVector; ++channel) {
    std::array<Line<kFrom>, kTo> rows;
#pragma GCC unroll 4
    for (size_t j = 0; j < kFrom; ++j) {
      Line<kFrom> column;
#pragma GCC unroll 4
      for (size_t i = 0; i < kFrom; ++i) column[i] = sources[i * kFrom + j][channel];
      const Line<kTo> made = line(column);
#pragma GCC unroll 4
      for (size_t i = 0; i < kTo; ++i) rows[i][j] = made[i];
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < kTo; ++i) {
      const Line<kTo> made = line(rows[i]);
#pragma GCC unroll 4
      for (size_t j = 0; j < kTo; ++j) {
        targets[i * kTo + j][channel] = made[j];
        if constexpr (kChecks) highest = std::max(highest, std::bit_cast<uint32_t>(made[j]) & kExponent);
      }
    }
  }
  return highest != kExponent;
}

// Sixteen matrices. Their strides are no powers of two, which keeps them in different sets of the cache.
class Planes {
 public:
  Planes(Scratch& scratch, int64_t rows, int64_t columns)
      : stride(columns + (columns > dense::kColumnsAtOnce ? kWidestVector : 0)),
        size_(rows * stride + kWidestVector),
        data_(scratch.room_for(kPlanes * size_)) {}

  dense::Rows<float> operator[](int64_t plane) const { return {data_ + plane * size_, stride}; }
  dense::Rows<const float> operand(int64_t plane, int64_t column = 0) const {
    return {data_ + plane * size_ + column, stride};
  }

  auto square(int64_t row) const {
    return [this, row](int64_t i, int64_t j) { return data_ + (4 * i + j) * size_ + row * stride; };
  }

  int64_t stride;

 private:
  int64_t size_;
  float* data_;
};

// The squares of 2 x 2 pixels that cover some images, in blocks.
struct Tiles {
  Tiles(const Images& images, int64_t channels)
      : down(divide_up(images.height, 2)),
        across(divide_up(images.width, 2)),
        count(images.count * down * across),
        block(std::max(kFewestTiles,
                       kCachedFloats / (kPlanes * channels) / dense::kRowsAtOnce * dense::kRowsAtOnce)) {}

  // Calls `use(row, pixel)` for some of them. `pixel(i, j)` counts from the tile's corner less the padding,
  // and is `outside` beyond the image.
  void for_each(int64_t first, int64_t size, const Images& images, std::array<int64_t, 2> padding,
                float* outside, const auto& use) const {
    int64_t image = first / (down * across), top = first / across % down, left = first % across;
    for (int64_t row = 0; row < size; ++row) {
      const int64_t y = 2 * top - padding[0], x = 2 * left - padding[1];
      use(row, [&](int64_t i, int64_t j) {
        return images.has(y + i, x + j) ? images.at(image, y + i, x + j) : outside;
      });
      if (++left < across) continue;
      left = 0;
      top = top + 1 < down ? top + 1 : 0;
      image += top == 0 ? 1 : 0;
    }
  }

  template <size_t kSide>
  void gather(const auto& line, int64_t first, int64_t size, const Images& images,
              std::array<int64_t, 2> padding, const Planes& to) const {
    std::vector<float> zeros(images.channels);
    vectorized([&] {
      for_each(first, size, images, padding, zeros.data(), [&](int64_t row, const auto& pixel) {
        transform<kSide, 4>(line, images.channels, pixel, to.square(row));
      });
    });
  }

  int64_t down, across, count, block;
};

// With a row for each channel that is summed over. The input's gradient takes the taps in reverse.
void transform_filter(const Images& filter, bool is_forward, const Planes& to, const Pool& pool) {
  const int64_t rows = is_forward ? filter.channels : filter.count,
                columns = is_forward ? filter.count : filter.channels;
  pool.run_ranges(rows / kWidestVector, kWidestVector * columns * 4, [&](int64_t first, int64_t end) {
    Scratch scratch;
    float* const turned = scratch.room_for(kTaps * kWidestVector * columns);
    vectorized([&] {
      for (int64_t row = first * kWidestVector; row < end * kWidestVector; ++row) {
        for (int64_t tap = 0; is_forward && row % kWidestVector == 0 && tap < kTaps; ++tap) {
          transpose(filter.data + tap * rows + row, kTaps * rows, columns, kWidestVector,
                    turned + tap * columns, kTaps * columns);
        }
        const auto tap = [&](int64_t i, int64_t j) {
          return is_forward ? turned + (row % kWidestVector * kTaps + 3 * i + j) * columns
                            : filter.at(row, 2 - i, 2 - j);
        };
        transform<3, 4>(kOfFilter, columns, tap, to.square(row));
      }
    });
  });
}

bool convolve(const ImageConvolution& convolution, bool is_forward, const Pool& pool) {
  const Images &from = is_forward ? convolution.x : convolution.y,
               &to = is_forward ? convolution.y : convolution.x;
  const std::array padding =
      is_forward ? convolution.padding : std::array{2 - convolution.padding[0], 2 - convolution.padding[1]};
  Scratch shared;
  const Planes filter(shared, from.channels, to.channels);
  transform_filter(convolution.filter, is_forward, filter, pool);
  const Tiles tiles(to, from.channels + to.channels);
  const int64_t bands = divide_up(tiles.count, dense::kRowsAtOnce);
  const int64_t blocks =
      std::min(bands, divide_up(divide_up(tiles.count, tiles.block), pool.threads()) * pool.threads());
  std::atomic<bool> is_finite = true;
  pool.run(blocks, [&](int64_t index) {
    thread_local Scratch of_inputs, of_outputs;
    const Share share(bands, blocks, index);
    const int64_t first = share.first * dense::kRowsAtOnce,
                  size = std::min(share.size * dense::kRowsAtOnce, tiles.count - first);
    const Planes inputs(of_inputs, size, from.channels), outputs(of_outputs, size, to.channels);
    tiles.gather<4>(kOfInput, first, size, from, padding, inputs);
    constexpr int64_t kPlaneOfAllPixels = 5;
    for (int64_t plane = 0; plane < kPlanes; ++plane) {
      multiply_in_strips({inputs[plane].data,
                          inputs.stride,
                          1,
                          filter.operand(plane),
                          outputs[plane],
                          size,
                          to.channels,
                          from.channels,
                          {plane == kPlaneOfAllPixels ? convolution.bias : nullptr, 0}});
    }
    std::vector<float> ignored(to.channels);
    vectorized([&] {
      tiles.for_each(first, size, to, {}, ignored.data(), [&](int64_t row, const auto& pixel) {
        if (!transform<4, 2, true>(kToOutput, to.channels, outputs.square(row), pixel)) is_finite = false;
      });
    });
  });
  return is_finite;
}

// Each thread sums over its own tiles.
bool differentiate(const ImageConvolution& convolution, const Pool& pool) {
  const Images &x = convolution.x, &y = convolution.y;
  const Tiles tiles(y, x.channels + y.channels);
  const int64_t parts = pool.threads();
  if (tiles.count < 2 * kFewestTiles * parts) return false;
  std::vector<Scratch> scratches(parts);
  std::vector<Planes> sums;
  sums.reserve(parts);
  for (Scratch& scratch : scratches) sums.emplace_back(scratch, y.channels, x.channels);
  pool.run(parts, [&](int64_t part) {
    Scratch of_inputs, of_outputs;
    const Share own(tiles.count, parts, part);
    const int64_t blocks = divide_up(own.size, 2 * tiles.block), most = divide_up(own.size, blocks);
    const Planes inputs(of_inputs, most, x.channels), outputs(of_outputs, most, y.channels);
    for (int64_t block = 0; block < blocks; ++block) {
      const Share share(own.size, blocks, block);
      tiles.gather<4>(kOfInput, own.first + share.first, share.size, x, convolution.padding, inputs);
      tiles.gather<2>(kOfOutput, own.first + share.first, share.size, y, {}, outputs);
      for (int64_t plane = 0; plane < kPlanes; ++plane) {
        multiply_in_strips({outputs[plane].data, 1, outputs.stride, inputs.operand(plane), sums[part][plane],
                            y.channels, x.channels, share.size,
                            block == 0 ? dense::Rows<const float>{} : sums[part].operand(plane)});
      }
    }
  });
  std::atomic<bool> is_finite = true;
  pool.run_ranges(y.channels, parts * x.channels * 4, [&](int64_t first, int64_t end) {
    vectorized([&] {
      for (int64_t row = first; row < end; ++row) {
        for (int64_t i = kPlanes; i < parts * kPlanes; ++i) {
          float* const total = sums[0][i % kPlanes].data + row * sums[0].stride;
          const float* const term = sums[i / kPlanes][i % kPlanes].data + row * sums[0].stride;
          std::transform(term, term + x.channels, total, total, std::plus());
        }
        const auto tap = [&](int64_t i, int64_t j) { return convolution.filter.at(row, i, j); };
        if (!transform<4, 3, true>(kToFilter, x.channels, sums[0].square(row), tap)) is_finite = false;
      }
    });
  });
  return is_finite;
}

bool suits(const ImageConvolution& convolution, const Images& tiled) {
  constexpr int64_t kLargestPlane = 1 << 20;
  constexpr std::array<int64_t, 2> kOnes{1, 1};
  const Images& filter = convolution.filter;
  const int64_t tiles = Tiles(tiled, 1).count, pixels = tiled.count * tiled.height * tiled.width;
  return filter.height == 3 && filter.width == 3 && convolution.groups == 1 && convolution.stride == kOnes &&
         convolution.dilation == kOnes && std::ranges::max(convolution.padding) <= 2 &&
         filter.count % kWidestVector == 0 && filter.channels % kWidestVector == 0 &&
         filter.count * filter.channels <= kLargestPlane && tiles >= 2 * kFewestTiles &&
         3 * kPlanes * tiles <= 2 * kTaps * pixels;
}

}  // namespace

// Differences would turn an infinity into NaN, so a result that is not finite is left to the direct form.
bool winograd(const ImageConvolution& convolution, Pass pass, const Pool& pool) {
  if (!suits(convolution, pass == Pass::kInputGradient ? convolution.x : convolution.y)) return false;
  return pass == Pass::kFilterGradient ? differentiate(convolution, pool)
                                       : convolve(convolution, pass == Pass::kForward, pool);
}

}  // namespace lazuli::cpu
