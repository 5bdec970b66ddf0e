// Convolutions of any rank. A transposed convolution is an ordinary one's gradient for its input, so three
// functions cover both kinds, forward and backward.
#include <algorithm>

#include "hlo/channels_last.h"
#include "hlo/partitioning.h"
#include "hlo/rewrites.h"
#include "hlo/target.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

Value with_bias(Value y, Value bias) {
  return bias.defined() ? widen(y) + along(widen(bias), y.dims(), 1) : y;
}

// The order of axes that the target convolves in, and the ways there from PyTorch's and back.
ConvolutionAxes image_axes(int64_t rank) {
  return target().needs.channels_last ? ConvolutionAxes{0, rank - 1, range(1, rank - 1)}
                                      : ConvolutionAxes{0, 1, range(2, rank)};
}
Value to_target_order(Value x) { return target().needs.channels_last ? to_channels_last(x) : x; }
Value from_target_order(Value x) { return target().needs.channels_last ? from_channels_last(x) : x; }

// Its functions take values from `as_operands`.
class Convolver : ConvolutionGeometry {
 public:
  Convolver(Value x, Value weight, const Dims& stride, const Dims& padding, const Dims& dilation,
            int64_t groups)
      : ConvolutionGeometry{.groups = groups, .dtype = x.dtype()}, spatial_(range(2, weight.rank())) {
    require(weight.rank() >= 3, "weight should have at least three dimensions");
    require(x.rank() == weight.rank(),
            "Expected {0}-dimensional input for {0}-dimensional weight {1}, but got "
            "{2}-dimensional input of size {3} instead",
            weight.rank(), weight.dims(), x.rank(), x.dims());
    window = pick(weight.dims(), spatial_);
    this->stride = per_dimension(stride, rank(), "stride");
    this->padding = per_dimension(padding, rank(), "padding");
    this->dilation = per_dimension(dilation, rank(), "dilation");
    require(groups > 0, "non-positive groups is not supported");
    require(std::ranges::min(this->padding) >= 0, "negative padding is not supported");
    require(std::ranges::min(this->stride) > 0, "non-positive stride is not supported");
    require(std::ranges::min(this->dilation) > 0, "dilation should be greater than zero");
    require(std::ranges::min(window) > 0, "kernel size should be greater than zero, but got {}", window);
    require(
        weight.size(0) >= groups && weight.size(0) % groups == 0,
        "Given groups={}, expected weight to be divisible by {} at dimension 0, but got weight of size {}",
        groups, groups, weight.dims());
  }

  Value forward(Value x, Value weight, Value bias = {}) const {
    check_channels(x, weight, weight.size(1) * groups);
    for (int64_t i = 0; i < rank(); ++i) {
      require(x.size(2 + i) + 2 * padding[i] >= reach(i),
              "Kernel size can't be greater than actual input size: "
              "the kernel is {}, and the input is {} before padding by {}",
              window, x.dims(), padding);
    }
    if (const Value own = rewrites().convolution(*this, x, weight, bias); own.defined()) return own;
    const Window sliding{.strides = stride, .low = padding, .high = padding, .dilations = dilation};
    return with_bias(slide(x, weight, {0, 1, spatial_}, sliding), bias);
  }

  Value transposed(Value x, Value weight, const Dims& output_padding) const {
    check_channels(x, weight, weight.size(0));
    const Dims extra = per_dimension(output_padding, rank(), "output_padding");
    Dims sizes;
    for (int64_t i = 0; i < rank(); ++i) {
      require(0 <= extra[i] && extra[i] < std::max(stride[i], dilation[i]),
              "output padding must be non-negative and smaller than either stride or dilation, but got {}",
              extra);
      sizes.push_back((x.size(2 + i) - 1) * stride[i] - 2 * padding[i] + reach(i) + extra[i]);
    }
    require(std::ranges::min(sizes) > 0, "the output size {} is too small", sizes);
    return input_gradient(x, weight, sizes);
  }

  Value input_gradient(Value grad, Value weight, const Dims& input_sizes) const {
    if (const Value own = rewrites().input_gradient(*this, grad, weight, input_sizes); own.defined())
      return own;
    Window sliding{.dilations = dilation, .input_dilations = stride};
    for (int64_t i = 0; i < rank(); ++i) {
      sliding.low.push_back(reach(i) - 1 - padding[i]);
      sliding.high.push_back(input_sizes[i] + padding[i] - span(grad, i));
    }
    // In this form, XLA knows it for the gradient that the vendors' libraries have.
    if (groups == 1) return slide(grad, reverse(weight, spatial_), {1, 0, spatial_}, sliding);
    // Within each group, input and output features change places.
    const int64_t outputs = weight.size(0) / groups, inputs = weight.size(1);
    weight = move_axis(reshape(reverse(weight, spatial_), join({groups, outputs, inputs}, window)), 2, 1);
    weight = reshape(weight, join({groups * inputs, outputs}, window));
    return slide(grad, weight, {0, 1, spatial_}, sliding);
  }

  // The batch is what gets summed, so it plays the features' part, and the gradient plays the kernel's.
  Value weight_gradient(Value grad, Value x) const {
    if (const Value own = rewrites().weight_gradient(*this, grad, x); own.defined()) return own;
    if (groups > 1 && restricts_splits()) return weight_gradient_by_matmuls(grad, x);
    Window sliding{.strides = dilation, .low = padding, .dilations = stride};
    for (int64_t i = 0; i < rank(); ++i) {
      sliding.high.push_back(reach(i) - 1 + span(grad, i) - x.size(2 + i) - padding[i]);
    }
    ConvolutionAxes swapped = image_axes(x.rank());
    std::swap(swapped.batch, swapped.feature);
    return convolution(to_target_order(x), to_target_order(grad),
                       {swapped, swapped, {1, 0, spatial_}, sliding, 1, groups});
  }

 private:
  // One matmul for each place in the kernel. Given groups, the partitioner would sum the convolution over
  // all the devices, also those that hold the same part of the batch.
  Value weight_gradient_by_matmuls(Value grad, Value x) const {
    const auto in_groups = [&](Value y) {
      return reshape(y, join({y.size(0), groups, y.size(1) / groups}, dims_from(y, 2)));
    };
    Dims high;
    for (int64_t i = 0; i < rank(); ++i)
      high.push_back(std::max<int64_t>(reach(i) - 1 + span(grad, i) - x.size(2 + i) - padding[i], 0));
    const Value padded = pad(x, 0, join({0, 0}, padding), join({0, 0}, high));
    const DotAxes axes{join({0}, range(3, rank() + 3)), {1}};
    Values places;
    for (int64_t place = 0; place < product(window); ++place) {
      Value seen = padded;
      for (int64_t i = rank() - 1, rest = place; i >= 0; rest /= window[i--]) {
        const int64_t start = rest % window[i] * dilation[i];
        seen = slice_axis(seen, 2 + i, start, start + span(grad, i), stride[i]);
      }
      places.push_back(unsqueeze(dot_general(in_groups(grad), in_groups(seen), axes, axes), 3));
    }
    return reshape(concatenate(places, 3), join({grad.size(1), x.size(1) / groups}, window));
  }

  Value slide(Value x, Value weight, const ConvolutionAxes& weight_axes, const Window& sliding) const {
    const ConvolutionAxes image = image_axes(x.rank());
    return from_target_order(
        convolution(to_target_order(x), weight, {image, weight_axes, image, sliding, groups}));
  }

  // How far apart the first and last windows start, inclusive.
  int64_t span(Value output, int64_t i) const { return (output.size(2 + i) - 1) * stride[i] + 1; }

  void check_channels(Value x, Value weight, int64_t channels) const {
    require(x.size(1) == channels,
            "Given groups={}, weight of size {}, expected input{} to have {} channels, but got {} channels "
            "instead",
            groups, weight.dims(), x.dims(), channels, x.size(1));
  }

  Dims spatial_;
};

// Widens them unless the target convolves their dtype, and gives that.
DType as_operands(std::initializer_list<Value*> operands) {
  const DType dtype = (*operands.begin())->dtype();
  for (Value* const operand : operands) {
    if (!operand->defined()) continue;
    require(operand->dtype() == dtype, "expected all operands to have the same dtype, but got {} and {}",
            dtype, operand->dtype());
    if (!is_16_bit_float(dtype) || !target().has.narrow_matmuls) *operand = widen(*operand);
  }
  return dtype;
}

Value convolve(Value x, Value weight, Value bias, const Dims& stride, const Dims& padding,
               const Dims& dilation, bool transposed, const Dims& output_padding, int64_t groups) {
  // The transposed kernel takes no bias, and its result must not be rounded before that is added.
  const Convolver geometry(only_number(transposed && bias.defined() ? widen(x) : x), weight, stride, padding,
                           dilation, groups);
  const DType dtype = as_operands({&x, &weight, &bias});
  const int64_t channels = transposed ? weight.size(1) * groups : weight.size(0);
  require(!bias.defined() || bias.dims() == Dims{channels},
          "Given weight of size {}, expected bias to be 1-dimensional with {} "
          "elements, but got bias of size {} instead",
          weight.dims(), channels, bias.defined() ? bias.dims() : Dims{});
  return convert(transposed ? with_bias(geometry.transposed(x, weight, output_padding), bias)
                            : geometry.forward(x, weight, bias),
                 dtype);
}
LOWER_AS("convolution", convolve, Strides::kAnyInputFormat, Matmuls::kSome);
LOWER_AS("convolution_overrideable", convolve, Strides::kAnyInputFormat, Matmuls::kSome);

Values convolution_backward(Value grad, Value x, Value weight, Unused /*bias_sizes*/, const Dims& stride,
                            const Dims& padding, const Dims& dilation, bool transposed,
                            Unused /*output_padding*/, int64_t groups, const Dims& wanted) {
  const Convolver geometry(x, weight, stride, padding, dilation, groups);
  const DType dtype = as_operands({&grad, &x, &weight});
  Values grads(3);
  if (wanted[0] != 0) {
    const Dims sizes = pick(x.dims(), range(2, x.rank()));
    // An output padding beyond the stride can leave room for more windows than the input had.
    grads[0] = transposed
                   ? slice(geometry.forward(grad, weight), Dims(x.rank(), 0), x.dims(), Dims(x.rank(), 1))
                   : geometry.input_gradient(grad, weight, sizes);
  }
  if (wanted[1] != 0) {
    if (x.numel() == 0) {
      grads[1] = full(0, weight.type());
    } else {
      grads[1] = transposed ? geometry.weight_gradient(x, grad) : geometry.weight_gradient(grad, x);
    }
  }
  if (wanted[2] != 0) grads[2] = reduce_sum(widen(grad), other_axes(grad.rank(), {1}));
  for (Value& each : grads) each = each.defined() ? convert(each, dtype) : each;
  return grads;
}
LOWER(convolution_backward, Strides::kAnyInputFormat, Matmuls::kSome);

Values backward_overrideable(Value grad, Value x, Value weight, const Dims& stride, const Dims& padding,
                             const Dims& dilation, bool transposed, Unused /*output_padding*/, int64_t groups,
                             const Dims& wanted) {
  return convolution_backward(grad, x, weight, {}, stride, padding, dilation, transposed, {}, groups, wanted);
}
LOWER_AS("convolution_backward_overrideable", backward_overrideable, Strides::kAnyInputFormat,
         Matmuls::kSome);

}  // namespace
}  // namespace lazuli::lower
