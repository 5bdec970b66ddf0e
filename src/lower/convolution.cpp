// Convolutions of any rank. A transposed convolution is an ordinary one's gradient for its input, so three
// functions cover both kinds, forward and backward.
#include <algorithm>

#include "hlo/channels_last.h"
#include "hlo/kernel.h"
#include "hlo/partitioning.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

Value with_bias(Value y, Value bias) { return bias.defined() ? y + along(bias, y.dims(), 1) : y; }

// Its functions take and give widened values.
class Geometry {
 public:
  Geometry(Value x, Value weight, const Dims& stride, const Dims& padding, const Dims& dilation,
           int64_t groups)
      : spatial_(range(2, weight.rank())),
        groups_(groups),
        kernel_dtype_(groups == 1 ? product_dtype(x.dtype()) : widened(x.dtype())) {
    require(weight.rank() >= 3, "weight should have at least three dimensions");
    require(x.rank() == weight.rank(),
            "Expected {0}-dimensional input for {0}-dimensional weight {1}, but got "
            "{2}-dimensional input of size {3} instead",
            weight.rank(), weight.dims(), x.rank(), x.dims());
    stride_ = per_dimension(stride, rank(), "stride");
    padding_ = per_dimension(padding, rank(), "padding");
    dilation_ = per_dimension(dilation, rank(), "dilation");
    kernel_ = pick(weight.dims(), spatial_);
    require(groups > 0, "non-positive groups is not supported");
    require(std::ranges::min(padding_) >= 0, "negative padding is not supported");
    require(std::ranges::min(stride_) > 0, "non-positive stride is not supported");
    require(std::ranges::min(dilation_) > 0, "dilation should be greater than zero");
    require(std::ranges::min(kernel_) > 0, "kernel size should be greater than zero, but got {}", kernel_);
    require(
        weight.size(0) >= groups && weight.size(0) % groups == 0,
        "Given groups={}, expected weight to be divisible by {} at dimension 0, but got weight of size {}",
        groups, groups, weight.dims());
  }

  Value forward(Value x, Value weight, Value bias = {}) const {
    check_channels(x, weight, weight.size(1) * groups_);
    for (int64_t i = 0; i < rank(); ++i) {
      require(x.size(2 + i) + 2 * padding_[i] >= reach(i),
              "Kernel size can't be greater than actual input size: "
              "the kernel is {}, and the input is {} before padding by {}",
              kernel_, x.dims(), padding_);
    }
    const Dims dims = join({x.size(0), weight.size(0)}, output_sizes(dims_from(x, 2)));
    if (suits_kernel(x, dims, weight.size(1)))
      return with_kernel(Kernel::kConvolution, x, weight, dims, bias);
    const Window window{.strides = stride_, .low = padding_, .high = padding_, .dilations = dilation_};
    return with_bias(from_channels_last(slide(to_channels_last(x), weight, window)), bias);
  }

  Value transposed(Value x, Value weight, const Dims& output_padding) const {
    check_channels(x, weight, weight.size(0));
    const Dims extra = per_dimension(output_padding, rank(), "output_padding");
    Dims sizes;
    for (int64_t i = 0; i < rank(); ++i) {
      require(0 <= extra[i] && extra[i] < std::max(stride_[i], dilation_[i]),
              "output padding must be non-negative and smaller than either stride or dilation, but got {}",
              extra);
      sizes.push_back((x.size(2 + i) - 1) * stride_[i] - 2 * padding_[i] + reach(i) + extra[i]);
    }
    require(std::ranges::min(sizes) > 0, "the output size {} is too small", sizes);
    return input_gradient(x, weight, sizes);
  }

  Value input_gradient(Value grad, Value weight, const Dims& input_sizes) const {
    if (suits_kernel(grad, grad.dims(), weight.size(1)) && output_sizes(input_sizes) == dims_from(grad, 2))
      return with_kernel(Kernel::kInputGradient, grad, weight,
                         join({grad.size(0), weight.size(1) * groups_}, input_sizes));
    if (product(stride_) > 1 && product(dilation_) == 1 && groups_ == 1)
      return input_gradient_by_phases(grad, weight, input_sizes);
    Window window{.dilations = dilation_, .input_dilations = stride_};
    for (int64_t i = 0; i < rank(); ++i) {
      window.low.push_back(reach(i) - 1 - padding_[i]);
      window.high.push_back(input_sizes[i] + padding_[i] - span(grad, i));
    }
    // Within each group, input and output features change places.
    const int64_t outputs = weight.size(0) / groups_, inputs = weight.size(1);
    weight = move_axis(reshape(reverse(weight, spatial_), join({groups_, outputs, inputs}, kernel_)), 2, 1);
    weight = reshape(weight, join({groups_ * inputs, outputs}, kernel_));
    return from_channels_last(slide(to_channels_last(grad), weight, window));
  }

  // The batch is what gets summed, so it plays the features' part, and the gradient plays the kernel's.
  Value weight_gradient(Value grad, Value x) const {
    if (suits_kernel(grad, grad.dims(), x.size(1) / groups_) &&
        output_sizes(dims_from(x, 2)) == dims_from(grad, 2))
      return with_kernel(Kernel::kFilterGradient, grad, x,
                         join({grad.size(1), x.size(1) / groups_}, kernel_));
    if (groups_ > 1 && is_partitioned()) return weight_gradient_by_products(grad, x);
    Window window{.strides = dilation_, .low = padding_, .dilations = stride_};
    for (int64_t i = 0; i < rank(); ++i) {
      window.high.push_back(reach(i) - 1 + span(grad, i) - x.size(2 + i) - padding_[i]);
    }
    const ConvolutionAxes swapped{rank() + 1, 0, range(1, rank() + 1)};
    return convolution(to_channels_last(x), to_channels_last(grad),
                       {swapped, swapped, {1, 0, spatial_}, window, 1, groups_});
  }

 private:
  int64_t rank() const { return std::ssize(spatial_); }

  // One product for each place in the kernel. Given groups, the partitioner would sum the convolution over
  // all the devices, also those that hold the same part of the batch.
  Value weight_gradient_by_products(Value grad, Value x) const {
    const auto in_groups = [&](Value y) {
      return reshape(y, join({y.size(0), groups_, y.size(1) / groups_}, dims_from(y, 2)));
    };
    Dims high;
    for (int64_t i = 0; i < rank(); ++i)
      high.push_back(std::max<int64_t>(reach(i) - 1 + span(grad, i) - x.size(2 + i) - padding_[i], 0));
    const Value padded = pad(x, 0, join({0, 0}, padding_), join({0, 0}, high));
    const DotAxes axes{join({0}, range(3, rank() + 3)), {1}};
    Values places;
    for (int64_t place = 0; place < product(kernel_); ++place) {
      Value seen = padded;
      for (int64_t i = rank() - 1, rest = place; i >= 0; rest /= kernel_[i--]) {
        const int64_t start = rest % kernel_[i] * dilation_[i];
        seen = slice_axis(seen, 2 + i, start, start + span(grad, i), stride_[i]);
      }
      places.push_back(unsqueeze(dot_general(in_groups(grad), in_groups(seen), axes, axes), 3));
    }
    return reshape(concatenate(places, 3), join({grad.size(1), x.size(1) / groups_}, kernel_));
  }

  Dims output_sizes(Dims sizes) const {
    for (int64_t i = 0; i < rank(); ++i)
      sizes[i] = (sizes[i] + 2 * padding_[i] - reach(i) + stride_[i]) / stride_[i];
    return sizes;
  }

  bool suits_kernel(Value batch, const Dims& output, int64_t channels_in_group) const {
    constexpr int64_t kFewestMultiplications = int64_t{1} << 18;
    return has_kernels_for(batch) && batch.dtype() == DType::kFloat32 && rank() <= 3 &&
           product(output) * channels_in_group * product(kernel_) >= kFewestMultiplications;
  }

  Value with_kernel(Kernel kernel, Value first, Value second, const Dims& dims, Value bias = {}) const {
    const Dims numbers = join(join({groups_}, stride_), join(padding_, dilation_));
    Values operands{to_channels_last(first), to_channels_last(second)};
    if (bias.defined()) operands.push_back(bias);
    for (Value& operand : operands) operand = convert(operand, kernel_dtype_);
    const Type type{kernel_dtype_, entries_to_channels_last(dims)};
    return from_channels_last(widen(call_kernel(kernel, operands, {type}, numbers)[0]));
  }

  // With the channels last in x and in the result.
  Value slide(Value x, Value weight, const Window& window) const {
    const ConvolutionAxes channels_last{0, rank() + 1, range(1, rank() + 1)};
    return convolution(x, weight, {channels_last, {0, 1, spatial_}, channels_last, window, groups_});
  }

  // Spreading the gradient out by the stride would spend most of the work on zeros. Instead, input position
  // q * stride + r meets only the taps m * stride + r, so each phase r is a small dense convolution. The
  // phases are computed as extra channels, and then interleaved.
  Value input_gradient_by_phases(Value grad, Value weight, const Dims& input_sizes) const {
    const int64_t outputs = weight.size(0), inputs = weight.size(1), n = rank();
    Dims taps, phases, split{outputs, inputs}, filler{0, 0}, tap_axes, phase_axes;
    Window window;
    for (int64_t i = 0; i < n; ++i) {
      taps.push_back((kernel_[i] + stride_[i] - 1) / stride_[i]);
      phases.push_back(std::min(kernel_[i], stride_[i]));
      split.insert(split.end(), {taps[i], phases[i]});
      filler.push_back(taps[i] * phases[i] - kernel_[i]);
      tap_axes.push_back(2 + 2 * i);
      phase_axes.push_back(3 + 2 * i);
      window.low.push_back(taps[i] - 1);
    }
    window.high = window.low;
    weight = reverse(reshape(pad(weight, 0, Dims(n + 2, 0), filler), split), tap_axes);
    weight = transpose(weight, join(phase_axes, join({1, 0}, tap_axes)));
    weight = reshape(weight, join({product(phases) * inputs, outputs}, taps));

    // From (batch, q..., r..., channel) to (batch, q, r, q, r, ..., channel).
    Value spread = slide(to_channels_last(grad), weight, window);
    const Dims blocks = pick(spread.dims(), range(0, n + 1));
    spread = reshape(spread, join(blocks, join(phases, {inputs})));
    Dims order{0}, unreached(spread.rank(), 0), merged{blocks[0]}, low{0}, high{0};
    for (int64_t i = 0; i < n; ++i) {
      order.insert(order.end(), {1 + i, n + 1 + i});
      unreached[2 + 2 * i] = stride_[i] - phases[i];
      merged.push_back(blocks[1 + i] * stride_[i]);
      low.push_back(-padding_[i]);
      high.push_back(input_sizes[i] + padding_[i] - merged.back());
    }
    spread = transpose(spread, join(order, {2 * n + 1}));
    spread = reshape(pad(spread, 0, Dims(spread.rank(), 0), unreached), join(merged, {inputs}));
    return from_channels_last(pad(spread, 0, join(low, {0}), join(high, {0})));
  }

  // How much of the input one window covers, and how far apart the first and last windows start, inclusive.
  int64_t reach(int64_t i) const { return (kernel_[i] - 1) * dilation_[i] + 1; }
  int64_t span(Value output, int64_t i) const { return (output.size(2 + i) - 1) * stride_[i] + 1; }

  void check_channels(Value x, Value weight, int64_t channels) const {
    require(x.size(1) == channels,
            "Given groups={}, weight of size {}, expected input{} to have {} channels, but got {} channels "
            "instead",
            groups_, weight.dims(), x.dims(), channels, x.size(1));
  }

  Dims spatial_, stride_, padding_, dilation_, kernel_;
  int64_t groups_;
  DType kernel_dtype_;
};

// Gives the dtype that they had.
DType widen_all(std::initializer_list<Value*> operands) {
  const DType dtype = (*operands.begin())->dtype();
  for (Value* const operand : operands) {
    if (!operand->defined()) continue;
    require(operand->dtype() == dtype, "expected all operands to have the same dtype, but got {} and {}",
            dtype, operand->dtype());
    *operand = widen(*operand);
  }
  return dtype;
}

Value convolve(Value x, Value weight, Value bias, const Dims& stride, const Dims& padding,
               const Dims& dilation, bool transposed, const Dims& output_padding, int64_t groups) {
  // The transposed kernel takes no bias, and its result must not be rounded before that is added.
  const Geometry geometry(only_number(transposed && bias.defined() ? widen(x) : x), weight, stride, padding,
                          dilation, groups);
  const DType dtype = widen_all({&x, &weight, &bias});
  const int64_t channels = transposed ? weight.size(1) * groups : weight.size(0);
  require(!bias.defined() || bias.dims() == Dims{channels},
          "Given weight of size {}, expected bias to be 1-dimensional with {} "
          "elements, but got bias of size {} instead",
          weight.dims(), channels, bias.defined() ? bias.dims() : Dims{});
  return convert(transposed ? with_bias(geometry.transposed(x, weight, output_padding), bias)
                            : geometry.forward(x, weight, bias),
                 dtype);
}
LOWER_AS("convolution", convolve, Strides::kAnyInputFormat);
LOWER_AS("convolution_overrideable", convolve, Strides::kAnyInputFormat);

Values convolution_backward(Value grad, Value x, Value weight, Unused /*bias_sizes*/, const Dims& stride,
                            const Dims& padding, const Dims& dilation, bool transposed,
                            Unused /*output_padding*/, int64_t groups, const Dims& wanted) {
  const Geometry geometry(x, weight, stride, padding, dilation, groups);
  const DType dtype = widen_all({&grad, &x, &weight});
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
  if (wanted[2] != 0) grads[2] = reduce_sum(grad, other_axes(grad.rank(), {1}));
  for (Value& each : grads) each = each.defined() ? convert(each, dtype) : each;
  return grads;
}
LOWER(convolution_backward, Strides::kAnyInputFormat);

Values backward_overrideable(Value grad, Value x, Value weight, const Dims& stride, const Dims& padding,
                             const Dims& dilation, bool transposed, Unused /*output_padding*/, int64_t groups,
                             const Dims& wanted) {
  return convolution_backward(grad, x, weight, {}, stride, padding, dilation, transposed, {}, groups, wanted);
}
LOWER_AS("convolution_backward_overrideable", backward_overrideable, Strides::kAnyInputFormat);

}  // namespace
}  // namespace lazuli::lower
