// Convolutions on our kernels, and strided ones' gradients in phases.
#include <algorithm>

#include "backends/cpu/rewrites/rewrites.h"
#include "hlo/channels_last.h"
#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "hlo/structured.h"

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

Dims spatial_sizes(Value x) { return {x.dims().begin() + 2, x.dims().end()}; }

bool suits_kernel(KernelCalls& kernels, const ConvolutionGeometry& geometry, Value batch, const Dims& output,
                  int64_t channels_in_group) {
  constexpr int64_t kFewestMultiplications = int64_t{1} << 18;
  return kernels.are_on_for(batch) && !is_off(Family::kConvolution) && batch.dtype() == DType::kFloat32 &&
         geometry.rank() <= 3 &&
         product(output) * channels_in_group * product(geometry.window) >= kFewestMultiplications;
}

Value with_kernel(KernelCalls& kernels, Kernel kernel, const ConvolutionGeometry& geometry, Value first,
                  Value second, const Dims& dims, Value bias = {}) {
  const DType dtype = geometry.groups == 1 ? kernels.matmul_dtype(geometry.dtype) : widened(geometry.dtype);
  const Dims numbers =
      join(join({geometry.groups}, geometry.stride), join(geometry.padding, geometry.dilation));
  Values operands{to_channels_last(first), to_channels_last(second)};
  if (bias.defined()) operands.push_back(bias);
  for (Value& operand : operands) operand = convert(operand, dtype);
  const Type type{dtype, entries_to_channels_last(dims)};
  return from_channels_last(widen(kernels.call(kernel, operands, {type}, numbers)[0]));
}

// Spreading the gradient out by the stride would spend most of the work on zeros. Instead, input position
// q * stride + r meets only the taps m * stride + r, so each phase r is a small dense convolution. The
// phases are computed as extra channels, and then interleaved.
Value input_gradient_by_phases(const ConvolutionGeometry& geometry, Value grad, Value weight,
                               const Dims& input_sizes) {
  const int64_t outputs = weight.size(0), inputs = weight.size(1), n = geometry.rank();
  const Dims &stride = geometry.stride, &padding = geometry.padding;
  Dims taps, phases, split{outputs, inputs}, filler{0, 0}, tap_axes, phase_axes;
  Window window;
  for (int64_t i = 0; i < n; ++i) {
    taps.push_back((geometry.window[i] + stride[i] - 1) / stride[i]);
    phases.push_back(std::min(geometry.window[i], stride[i]));
    split.insert(split.end(), {taps[i], phases[i]});
    filler.push_back(taps[i] * phases[i] - geometry.window[i]);
    tap_axes.push_back(2 + 2 * i);
    phase_axes.push_back(3 + 2 * i);
    window.low.push_back(taps[i] - 1);
  }
  window.high = window.low;
  weight = reverse(reshape(pad(weight, 0, Dims(n + 2, 0), filler), split), tap_axes);
  weight = transpose(weight, join(phase_axes, join({1, 0}, tap_axes)));
  weight = reshape(weight, join({product(phases) * inputs, outputs}, taps));

  // From (batch, q..., r..., channel) to (batch, q, r, q, r, ..., channel).
  const ConvolutionAxes last{0, n + 1, range(1, n + 1)};
  Value spread = convolution(to_channels_last(grad), weight, {last, {0, 1, range(2, n + 2)}, last, window});
  const Dims blocks = pick(spread.dims(), range(0, n + 1));
  spread = reshape(spread, join(blocks, join(phases, {inputs})));
  Dims order{0}, unreached(spread.rank(), 0), merged{blocks[0]}, low{0}, high{0};
  for (int64_t i = 0; i < n; ++i) {
    order.insert(order.end(), {1 + i, n + 1 + i});
    unreached[2 + 2 * i] = stride[i] - phases[i];
    merged.push_back(blocks[1 + i] * stride[i]);
    low.push_back(-padding[i]);
    high.push_back(input_sizes[i] + padding[i] - merged.back());
  }
  spread = transpose(spread, join(order, {2 * n + 1}));
  spread = reshape(pad(spread, 0, Dims(spread.rank(), 0), unreached), join(merged, {inputs}));
  return from_channels_last(pad(spread, 0, join(low, {0}), join(high, {0})));
}

}  // namespace

Value Rewrites::convolution(const ConvolutionGeometry& geometry, Value x, Value weight, Value bias) {
  const Dims dims = join({x.size(0), weight.size(0)}, geometry.output_sizes(spatial_sizes(x)));
  if (!suits_kernel(kernels_, geometry, x, dims, weight.size(1))) return {};
  return with_kernel(kernels_, Kernel::kConvolution, geometry, x, weight, dims, bias);
}

Value Rewrites::input_gradient(const ConvolutionGeometry& geometry, Value grad, Value weight,
                               const Dims& input_sizes) {
  if (suits_kernel(kernels_, geometry, grad, grad.dims(), weight.size(1)) &&
      geometry.output_sizes(input_sizes) == spatial_sizes(grad)) {
    return with_kernel(kernels_, Kernel::kInputGradient, geometry, grad, weight,
                       join({grad.size(0), weight.size(1) * geometry.groups}, input_sizes));
  }
  const bool has_phases =
      product(geometry.stride) > 1 && product(geometry.dilation) == 1 && geometry.groups == 1;
  return has_phases ? input_gradient_by_phases(geometry, grad, weight, input_sizes) : Value();
}

Value Rewrites::weight_gradient(const ConvolutionGeometry& geometry, Value grad, Value x) {
  const int64_t channels = x.size(1) / geometry.groups;
  if (!suits_kernel(kernels_, geometry, grad, grad.dims(), channels) ||
      geometry.output_sizes(spatial_sizes(x)) != spatial_sizes(grad))
    return {};
  return with_kernel(kernels_, Kernel::kFilterGradient, geometry, grad, x,
                     join({grad.size(1), channels}, geometry.window));
}

}  // namespace lazuli::cpu
