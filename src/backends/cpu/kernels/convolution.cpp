// Convolutions on ATen's kernels, which are mostly oneDNN's, with a part of the batch on each thread.
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "backends/cpu/kernels/families.h"
#include "backends/cpu/kernels/images.h"
#include "backends/cpu/kernels/routines.h"
#include "backends/cpu/kernels/tensors.h"

namespace lazuli::cpu {
namespace {

using at::Tensor;

// Each part has its own copy of the filter, and of the filter's gradient.
constexpr int64_t kMostParts = 32;
// Parts of about this many elements come back from ATen while they are still in the cache.
constexpr int64_t kPartSize = int64_t{1} << 17;

Tensor image(const Array& array) { return as_tensor(array).movedim(-1, 1); }

struct Geometry {
  explicit Geometry(std::span<const int64_t> numbers)
      : groups(numbers[0]),
        rank((numbers.size() - 1) / 3),
        strides(&numbers[1], rank),
        padding(&numbers[1 + rank], rank),
        dilations(&numbers[1 + 2 * rank], rank),
        zeros(rank) {}

  Tensor forward(const Tensor& x, const Tensor& filter, const std::optional<Tensor>& bias) const {
    return at::convolution(x, filter, bias, strides, padding, dilations, false, zeros, groups);
  }

  Tensor backward(const Tensor& gradient, const Tensor& x, const Tensor& filter, bool for_input) const {
    auto [of_input, of_filter, of_bias] =
        at::convolution_backward(gradient, x, filter, std::nullopt, strides, padding, dilations, false, zeros,
                                 groups, {for_input, !for_input, false});
    return for_input ? of_input : of_filter;
  }

  int64_t groups;
  size_t rank;
  c10::IntArrayRef strides, padding, dilations;
  hlo::Dims zeros;
};

// Each part pays for laying the filter out anew, so it should be much larger than that.
int64_t parts_of(const Tensor& images, const Tensor& filter, const Pool& pool) {
  const int64_t rounds = images.numel() / (pool.threads() * std::max(kPartSize, 8 * filter.numel()));
  return std::min({images.size(0), pool.threads() * std::max<int64_t>(rounds, 1), kMostParts});
}

bool with_own_loops(const Call& call, Pass pass) {
  if (call.results[0].type.rank() != 4 || call.results[0].is_narrow()) return false;
  const ImageConvolution convolution(call, pass);
  return (!is_off(Family::kDepthwise) && depthwise(convolution, pass, call.pool)) ||
         (!is_off(Family::kWinograd) && winograd(convolution, pass, call.pool)) ||
         (!is_off(Family::kPatches) && by_patches(convolution, pass, call.pool));
}

}  // namespace

void convolution(const Call& call) {
  if (with_own_loops(call, Pass::kForward)) return;
  const Geometry geometry(call.numbers);
  const Tensor x = image(call.operands[0]), filter = image(call.operands[1]), y = image(call.results[0]);
  const int64_t parts = parts_of(y, filter, call.pool);
  // A small batch is also split by the result's channels.
  const int64_t slices =
      geometry.groups == 1 ? std::max<int64_t>(1, std::min(call.pool.threads() / parts, y.size(1) / 32)) : 1;
  call.pool.run(parts * slices, [&](int64_t index) {
    const Share batch(x.size(0), parts, index / slices), channels(y.size(1), slices, index % slices);
    std::optional<Tensor> bias;
    if (call.operands.size() > 2) bias = as_tensor(call.operands[2]).narrow(0, channels.first, channels.size);
    y.narrow(0, batch.first, batch.size)
        .narrow(1, channels.first, channels.size)
        .copy_(geometry.forward(x.narrow(0, batch.first, batch.size),
                                filter.narrow(0, channels.first, channels.size), bias));
  });
}

void input_gradient(const Call& call) {
  if (with_own_loops(call, Pass::kInputGradient)) return;
  const Geometry geometry(call.numbers);
  const Tensor gradient = image(call.operands[0]), filter = image(call.operands[1]),
               result = image(call.results[0]);
  const int64_t parts = parts_of(result, filter, call.pool);
  call.pool.run(parts, [&](int64_t index) {
    const Share batch(result.size(0), parts, index);
    const Tensor part = result.narrow(0, batch.first, batch.size);
    part.copy_(
        geometry.backward(gradient.narrow(0, batch.first, batch.size), part, filter, /*for_input=*/true));
  });
}

void filter_gradient(const Call& call) {
  if (with_own_loops(call, Pass::kFilterGradient)) return;
  const Geometry geometry(call.numbers);
  const Tensor gradient = image(call.operands[0]), x = image(call.operands[1]),
               result = image(call.results[0]);
  if (call.results[0].is_narrow()) {
    // By channels, since the sums over parts of the batch would each be rounded.
    const int64_t slices = std::clamp<int64_t>(result.size(0) / 16, 1, call.pool.threads());
    return call.pool.run(slices, [&](int64_t index) {
      const Share channels(result.size(0), slices, index);
      const Tensor own = result.narrow(0, channels.first, channels.size);
      own.copy_(
          geometry.backward(gradient.narrow(1, channels.first, channels.size), x, own, /*for_input=*/false));
    });
  }
  std::vector<Tensor> parts(std::min({x.size(0), call.pool.threads(), kMostParts}));
  call.pool.run(std::ssize(parts), [&](int64_t index) {
    const Share batch(x.size(0), std::ssize(parts), index);
    parts[index] = geometry.backward(gradient.narrow(0, batch.first, batch.size),
                                     x.narrow(0, batch.first, batch.size), result, /*for_input=*/false);
  });
  call.pool.run_ranges(result.size(0), result.stride(0) * std::ssize(parts), [&](int64_t first, int64_t end) {
    const Tensor rows = result.slice(0, first, end).copy_(parts[0].slice(0, first, end));
    for (const Tensor& part : std::span(parts).subspan(1)) rows.add_(part.slice(0, first, end));
  });
}

}  // namespace lazuli::cpu
