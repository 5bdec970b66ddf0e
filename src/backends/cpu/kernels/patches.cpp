// Convolutions as matmuls, with a row for each pixel of y: the patch of x under the filter. Only a block of
// those rows exists at a time. That spares oneDNN's changes of layout, and its copies of the results.
#include <algorithm>

#include "backends/cpu/dense/transpose.h"
#include "backends/cpu/kernels/images.h"
#include "backends/cpu/kernels/scratch.h"

namespace lazuli::cpu {
namespace {

using dense::kColumnsAtOnce;
using dense::kWidestVector;

constexpr int64_t kBlock = 192, kLongestSum = 512;

// No power of two, which keeps the rows in different sets of the cache.
int64_t stride_for(int64_t columns) { return (divide_up(columns, kWidestVector) | 1) * kWidestVector; }

// A deep product goes in parts, each of which finds its strip of y in the cache.
void multiply_in_parts(dense::Product product) {
  const int64_t depth = product.depth, step = divide_up(depth, divide_up(depth, kLongestSum));
  for (int64_t done = 0; done < depth; done += step) {
    product.depth = std::min(step, depth - done);
    multiply_in_strips(product);
    product.x += step * product.x_across;
    product.y.data += step * product.y.stride;
    product.addend = {product.result.data, product.result.stride};
  }
}

class Patches {
 public:
  explicit Patches(const ImageConvolution& convolution)
      : convolution_(convolution),
        x_(convolution.x),
        filter_(convolution.filter),
        y_(convolution.y),
        length_(filter_.height * filter_.width * filter_.channels),
        stride_(stride_for(length_)),
        pixels_(y_.count * y_.height * y_.width) {}

  void convolve(const Pool& pool) const {
    Scratch shared;
    const int64_t stride = stride_for(y_.channels);
    float* const filter = shared.room_for(length_ * stride);
    pool.run_ranges(
        divide_up(length_, kWidestVector), kWidestVector * y_.channels, [&](int64_t first, int64_t end) {
          first *= kWidestVector;
          vectorized([&] {
            transpose(filter_.data + first, length_, y_.channels,
                      std::min(end * kWidestVector, length_) - first, filter + first * stride, stride);
          });
        });
    const int64_t blocks =
        std::min(pixels_, divide_up(divide_up(pixels_, kBlock), pool.threads()) * pool.threads());
    pool.run(blocks, [&](int64_t index) {
      Scratch scratch;
      const Share block(pixels_, blocks, index);
      const auto patches = gather(block.first, block.size, scratch);
      multiply_in_parts({patches.data,
                         patches.stride,
                         1,
                         {filter, stride},
                         {of_y(block.first), y_.channels},
                         block.size,
                         y_.channels,
                         length_,
                         {convolution_.bias, 0}});
    });
  }

  // Patches overlap, so a thread takes whole images.
  void spread(const Pool& pool) const {
    Scratch shared;
    float* const filter = shared.room_for(y_.channels * stride_);
    pool.run_ranges(y_.channels, length_, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row)
        std::copy_n(filter_.data + row * length_, length_, filter + row * stride_);
    });
    const int64_t area = y_.height * y_.width, parts = std::min(x_.count, pool.threads());
    pool.run(parts, [&](int64_t part) {
      Scratch scratch;
      float* const patches = scratch.room_for(kBlock * stride_);
      const Share images(x_.count, parts, part);
      const int64_t end = (images.first + images.size) * area;
      for (int64_t first = images.first * area, cleared = images.first; first < end; first += kBlock) {
        const int64_t size = std::min(kBlock, end - first), reached = divide_up(first + size, area);
        const bool is_direct = are_pixels();
        multiply_in_parts({of_y(first),
                           y_.channels,
                           1,
                           {filter, stride_},
                           is_direct ? dense::Rows<float>{x_.data + first * length_, length_}
                                     : dense::Rows<float>{patches, stride_},
                           size,
                           length_,
                           y_.channels});
        if (is_direct) continue;
        std::fill(x_.at(cleared, 0, 0), x_.at(reached, 0, 0), 0.0F);
        cleared = reached;
        vectorized([&] {
          for_each_run(first, size, patches, [](float* pixels, const float* run, int64_t count) {
            if (pixels != nullptr) std::transform(run, run + count, pixels, pixels, std::plus());
          });
        });
      }
    });
  }

  // A thread takes some pixels, or where the filter is the larger, some of y's channels.
  void differentiate(const Pool& pool) const {
    const int64_t parts = std::clamp<int64_t>(pixels_ / std::max(kBlock, y_.channels), 1, pool.threads());
    const int64_t slices = std::min(divide_up(pool.threads(), parts), divide_up(y_.channels, kColumnsAtOnce));
    const int64_t size = y_.channels * length_;
    Scratch shared;
    float* const others = shared.room_for((parts - 1) * size);
    pool.run(parts * slices, [&](int64_t index) {
      Scratch of_patches, of_gradients;
      const Share own(pixels_, parts, index / slices), channels(y_.channels, slices, index % slices);
      float* const sums =
          (index < slices ? filter_.data : others + (index / slices - 1) * size) + channels.first * length_;
      float* const gradients = of_gradients.room_for(channels.size * stride_for(kBlock));
      for (int64_t done = 0; done < own.size; done += kBlock) {
        const int64_t count = std::min(kBlock, own.size - done);
        const auto patches = gather(own.first + done, count, of_patches, /*may_lend=*/false);
        vectorized([&] {
          transpose(of_y(own.first + done) + channels.first, y_.channels, count, channels.size, gradients,
                    stride_for(kBlock));
        });
        multiply_in_strips({gradients,
                            stride_for(kBlock),
                            1,
                            patches,
                            {sums, length_},
                            channels.size,
                            length_,
                            count,
                            {done > 0 ? sums : nullptr, length_}});
      }
    });
    pool.run_ranges(parts > 1 ? size : 0, parts, [&](int64_t first, int64_t end) {
      for (const float* other = others; other < others + (parts - 1) * size; other += size)
        std::transform(other + first, other + end, filter_.data + first, filter_.data + first, std::plus());
    });
  }

 private:
  float* of_y(int64_t pixel) const { return y_.data + pixel * y_.channels; }

  bool are_pixels() const {
    return length_ == x_.channels && convolution_.stride == std::array<int64_t, 2>{1, 1} &&
           convolution_.padding == std::array<int64_t, 2>{};
  }

  // Calls `use(pixels, run, count)` for each run of floats that x and the patches share. The padding's are
  // null.
  void for_each_run(int64_t first, int64_t size, float* patches, const auto& use) const {
    const auto &stride = convolution_.stride, &padding = convolution_.padding,
               &dilation = convolution_.dilation;
    int64_t image = first / (y_.height * y_.width), down = first / y_.width % y_.height,
            across = first % y_.width;
    for (int64_t pixel = 0; pixel < size; ++pixel) {
      const int64_t left = across * stride[1] - padding[1];
      const int64_t taps =
          dilation[1] == 1 && left >= 0 && left + filter_.width <= x_.width ? filter_.width : 1;
      float* run = patches + pixel * stride_;
      for (int64_t i = 0; i < filter_.height; ++i) {
        for (int64_t j = 0; j < filter_.width; j += taps, run += taps * x_.channels) {
          const int64_t row = down * stride[0] - padding[0] + i * dilation[0],
                        column = left + j * dilation[1];
          use(x_.has(row, column) ? x_.at(image, row, column) : nullptr, run, taps * x_.channels);
        }
      }
      if (++across < y_.width) continue;
      across = 0;
      down = down + 1 < y_.height ? down + 1 : 0;
      image += down == 0 ? 1 : 0;
    }
  }

  dense::Rows<const float> gather(int64_t first, int64_t size, Scratch& scratch, bool may_lend = true) const {
    if (may_lend && are_pixels()) return {x_.data + first * length_, length_};
    float* const patches = scratch.room_for(size * stride_);
    for_each_run(first, size, patches, [](const float* pixels, float* run, int64_t count) {
      pixels != nullptr ? std::copy_n(pixels, count, run) : std::fill_n(run, count, 0.0F);
    });
    return {patches, stride_};
  }

  const ImageConvolution& convolution_;
  const Images &x_, &filter_, &y_;
  int64_t length_, stride_, pixels_;
};

}  // namespace

bool by_patches(const ImageConvolution& convolution, Pass pass, const Pool& pool) {
  constexpr int64_t kLongestPatch = 1 << 15;
  const Images& filter = convolution.filter;
  if (convolution.groups != 1 || filter.height * filter.width * filter.channels > kLongestPatch) return false;
  const Patches patches(convolution);
  pass == Pass::kForward         ? patches.convolve(pool)
  : pass == Pass::kInputGradient ? patches.spread(pool)
                                 : patches.differentiate(pool);
  return true;
}

}  // namespace lazuli::cpu
