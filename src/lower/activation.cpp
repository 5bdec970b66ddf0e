// Activation functions and their derivatives. Each comparison is the way round that passes NaN as PyTorch
// does.
#include <numbers>

#include "hlo/rewrites.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

LOWER_AS("relu", [](Value x) { return maximum(only_number(x), 0); }, kPointwiseExactly);

Value threshold(Value x, Scalar limit, Scalar value) { return select(only_number(x) <= limit, value, x); }
LOWER(threshold, kPointwiseExactly);

Value threshold_backward(Value grad, Value x, Special<0.0> limit) { return select(x <= limit, 0, grad); }
LOWER(threshold_backward, kPointwiseExactly);

Value leaky_relu(Value x, Scalar slope) { return select(only_float(x) > 0, x, x * slope); }
LOWER(leaky_relu, kPointwise);

Value leaky_relu_backward(Value grad, Value x, double slope, bool x_is_result) {
  require(!x_is_result || slope >= 0,
          "In-place leakyReLu backward calculation is triggered with a negative slope "
          "which is not supported. Please call the out-of-place version instead.");
  return select(x > 0, grad, grad * slope);
}
LOWER(leaky_relu_backward, kPointwise);

Value hardtanh(Value x, Scalar low, Scalar high) {
  if (!is_integer(x.dtype())) return clamp(only_number(x), low, high);
  // The bounds may lie outside a small integer's range.
  return convert(clamp(convert(x, DType::kInt64), low, high), x.dtype());
}
LOWER(hardtanh, kPointwiseExactly);

Value hardtanh_backward(Value grad, Value x, Scalar low, Scalar high) {
  return select((x <= low) | (x >= high), 0, grad);
}
LOWER(hardtanh_backward, kPointwise);

Value relu6_of_shifted(Value x) { return clamp(only_float(x) + 3, 0, 6); }
LOWER_AS("hardsigmoid", [](Value x) { return relu6_of_shifted(x) / 6; }, kPointwise);
LOWER_AS("hardswish", [](Value x) { return x * relu6_of_shifted(x) / 6; }, kPointwise);

Value hardsigmoid_backward(Value grad, Value x) { return select((x > -3) & (x < 3), grad / 6, 0); }
LOWER(hardsigmoid_backward, kPointwise);

Value hardswish_backward(Value grad, Value x) {
  return select(x <= -3, 0, select(x < 3, grad * (x / 3 + 0.5), grad));
}
LOWER(hardswish_backward, kPointwise);

LOWER_AS("sigmoid", logistic, kPointwiseToFloat);
LOWER_AS("sigmoid_backward", [](Value grad, Value y) { return grad * conj((1 - y) * y); }, kPointwise);
LOWER_AS("tanh_backward", [](Value grad, Value y) { return grad * conj(1 - y * y); }, kPointwise);

LOWER_AS("silu", [](Value x) { return x * logistic(x); }, kPointwise);

Value silu_backward(Value grad, Value x) {
  x = rewrites().saved_input(x, grad);
  const Value gate = logistic(x);
  return grad * conj(gate * (1 + x * (1 - gate)));
}
LOWER(silu_backward, kPointwise);

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

bool is_approximate(const std::string& approximate) {
  require(approximate == "none" || approximate == "tanh",
          "approximate argument must be either none or tanh.");
  return approximate == "tanh";
}

Value gelu_tanh(Value x) { return tanh(kSqrtTwoOverPi * (x + kGeluCubic * x * x * x)); }

Value gelu(Value x, const std::string& approximate) {
  only_float(x);
  return 0.5 * x * (1 + (is_approximate(approximate) ? gelu_tanh(x) : erf(x * kSqrtHalf)));
}
LOWER(gelu, kPointwise);

Value gelu_backward(Value grad, Value x, const std::string& approximate) {
  x = rewrites().saved_input(x, grad);
  if (!is_approximate(approximate)) {
    return grad * (0.5 * (1 + erf(x * kSqrtHalf)) + x * (kSqrtTwoOverPi / 2) * exp(-0.5 * x * x));
  }
  const Value t = gelu_tanh(x);
  return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * (kSqrtTwoOverPi * (1 + 3 * kGeluCubic * x * x)));
}
LOWER(gelu_backward, kPointwise);

Value elu(Value x, Scalar alpha, Special<1.0> scale, Special<1.0> input_scale) {
  return select(only_float(x) > 0, x * scale, expm1(x * input_scale) * (alpha * scale));
}
LOWER(elu, kPointwise);

Value elu_backward(Value grad, double alpha, double scale, double input_scale, bool is_result, Value x) {
  require(!is_result || alpha >= 0,
          "In-place elu backward calculation is triggered with a negative slope which "
          "is not supported. Please call the out-of-place version instead.");
  const Value slope = is_result ? x + alpha * scale : alpha * scale * exp(x * input_scale);
  return select(x <= 0, grad * input_scale * slope, grad * scale);
}
LOWER(elu_backward, kPointwise);

// Linear above the threshold, where exp would overflow.
Value softplus(Value x, Special<1.0> beta, Scalar threshold) {
  return select(only_float(x) * beta > threshold, x, log1p(exp(x * beta)) / beta);
}
LOWER(softplus, kPointwise);

Value softplus_backward(Value grad, Value x, Special<1.0> beta, Scalar threshold) {
  return select(x * beta > threshold, grad, grad * logistic(x * beta));
}
LOWER(softplus_backward, kPointwise);

Value mish_gate(Value x) { return tanh(log1p(exp(only_float(x)))); }
LOWER_AS("mish", [](Value x) { return x * mish_gate(x); }, kPointwise);

Value mish_backward(Value grad, Value x) {
  x = rewrites().saved_input(x, grad);
  const Value gate = mish_gate(x);
  return grad * (gate + x * logistic(x) * (1 - gate * gate));
}
LOWER(mish_backward, kPointwise);

// The second result is scratch space that PyTorch's CPU kernel hands to its backward.
Values log_sigmoid_forward(Value x) {
  const Value decay = exp(-abs(only_float(x)));
  return {minimum(x, 0) - log1p(decay), decay};
}
LOWER(log_sigmoid_forward, Promote::kSame, Strides::kContiguous);
LOWER_AS("log_sigmoid_backward", [](Value grad, Value x, Unused) { return grad * logistic(-x); }, kPointwise);

Value hardshrink(Value x, Scalar limit) { return select(abs(only_float(x)) <= limit, 0, x); }
LOWER(hardshrink, kPointwiseExactly);

Value softshrink(Value x, Scalar limit) {
  return select(abs(only_float(x)) <= limit, 0, x - sign(x) * limit);
}

void check_activation_limit(Numbers numbers, DType /*dtype*/) {
  require(numbers[1] >= 0, "lambda must be greater or equal to 0, but found to be {}.", *numbers[1]);
}
LOWER(softshrink, kPointwise, check_activation_limit);

Value shrink_backward(Value grad, Value x, Scalar limit) { return select(abs(x) <= limit, 0, grad); }
LOWER_AS("hardshrink_backward", shrink_backward, kPointwiseExactly);
LOWER_AS("softshrink_backward", shrink_backward, kPointwiseExactly);

Value prelu(Value x, Value weight) { return select(only_float(x) > 0, x, x * weight); }
LOWER_AS("_prelu_kernel", prelu, Promote::kSame, Strides::kElementwise);

Values prelu_backward(Value grad, Value x, Value weight) {
  return {select(x > 0, grad, grad * weight), select(x > 0, 0, grad * x)};
}
LOWER_AS("_prelu_kernel_backward", prelu_backward, Promote::kSame, Strides::kElementwise);

// The value and its gate.
std::pair<Value, Value> glu_halves(Value x, int64_t dim) {
  require(only_float(x).rank() > 0, "does not support 0-dimensional tensors");
  const int64_t axis = wrap_axis(dim, x.rank()), size = x.size(axis);
  require(size % 2 == 0, "Halving dimension must be even, but dimension {} is size {}", axis, size);
  return {slice_axis(x, axis, 0, size / 2), logistic(slice_axis(x, axis, size / 2, size))};
}

Value glu(Value x, int64_t dim) {
  const auto [value, gate] = glu_halves(x, dim);
  return value * gate;
}
LOWER(glu, Promote::kSame, Strides::kAnyInputFormat);

Value glu_backward(Value grad, Value x, int64_t dim) {
  const auto [value, gate] = glu_halves(x, dim);
  return concatenate({grad * gate, grad * value * gate * (1 - gate)}, wrap_axis(dim, x.rank()));
}
LOWER(glu_backward, Promote::kSame, Strides::kContiguous);

}  // namespace
}  // namespace lazuli::lower
