// Softmax, its logarithm, and their gradients.
#include "lower/softmax.h"

#include "hlo/sketching.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

constexpr std::string_view kOneHot = "stablehlo.select";  // With its `axes` set.

Value sum_along(Value x, const Dims& axes) { return unreduce(reduce_sum(x, axes), x.dims(), axes); }

// It may miss a NaN, which is faster, and harmless because the NaN spreads through the sum that follows.
Value peak(Value x, const Dims& axes) { return reduce(x, lowest(x.dtype()), axes, maximum); }

// As one node, so that the padding is filled once.
Value sketch_softmax(Value x, const Dims& axes, Value (*function)(Value, const Dims&)) {
  const auto redo = [=, dtype = x.dtype()](Padded& padded) {
    return Values{function(padded.filled(0, axes, lowest(dtype)), axes)};
  };
  return sketched({x}, {.operands = {range(0, x.rank())}, .results = {range(0, x.rank())}, .redo = redo})[0];
}

Value softmax_of(Value x, const Dims& axes) {
  if (is_sketching()) return sketch_softmax(x, axes, softmax_of);
  const Value powers = exp(x - unreduce(peak(x, axes), x.dims(), axes));
  return powers * unreduce(1 / reduce_sum(powers, axes), x.dims(), axes);
}

Value log_softmax_of(Value x, const Dims& axes) {
  if (is_sketching()) return sketch_softmax(x, axes, log_softmax_of);
  const Value shifted = x - unreduce(peak(x, axes), x.dims(), axes);
  return shifted - unreduce(log(reduce_sum(exp(shifted), axes)), x.dims(), axes);
}

template <auto kFunction>
Value forward(Value x, int64_t dim, bool half_to_float) {
  const Value y = kFunction(widen(only_float(x)), wrap_axes({dim}, x.rank()));
  return half_to_float ? y : convert(y, x.dtype());
}
LOWER_AS("_softmax", forward<softmax_of>, Strides::kContiguous);
LOWER_AS("_log_softmax", forward<log_softmax_of>, Strides::kContiguous);

// Attention's softmax, in which a row that is masked out entirely gives zeros rather than NaN.
Value safe_softmax(Value x, int64_t dim, std::optional<DType> dtype) {
  const DType result = dtype.value_or(x.dtype());
  const Dims axes = wrap_axes({dim}, x.rank());
  x = widen(only_float(convert(x, result)));
  const Value top = peak(x, axes);
  const Value powers = exp(x - unreduce(select(top == lowest(x.dtype()), 0, top), x.dims(), axes));
  const Value total = reduce_sum(powers, axes);
  return convert(powers * unreduce(select(total == 0, 0, 1 / total), x.dims(), axes), result);
}
LOWER_AS("_safe_softmax", safe_softmax, Strides::kContiguous);

Value softmax_backward(Value grad, Value y, int64_t dim, DType input_dtype) {
  grad = widen(grad);
  y = widen(y);
  return convert(y * (grad - sum_along(grad * y, wrap_axes({dim}, y.rank()))), input_dtype);
}
LOWER_AS("_softmax_backward_data", softmax_backward, Strides::kContiguous);

// What `one_hot` was given, if x is its result. Then x need never be in memory.
Value sum_of_gradient(Value x, const Dims& axes) {
  const Node& node = x.node();
  return node.op == kOneHot && node.axes == axes ? node.operands[1] : sum_along(x, axes);
}

Value log_softmax_backward(Value grad, Value y, int64_t dim, DType input_dtype) {
  grad = widen(grad);
  return convert(grad - exp(widen(y)) * sum_of_gradient(grad, wrap_axes({dim}, y.rank())), input_dtype);
}
LOWER_AS("_log_softmax_backward_data", log_softmax_backward, Strides::kContiguous);

}  // namespace

Value one_hot(Value positions, Value values, const Dims& dims, int64_t axis) {
  const DType index = dims[axis] <= INT32_MAX ? DType::kInt32 : DType::kInt64;
  const Value is_hot = iota({index, dims}, axis) == unreduce(convert(positions, index), dims, {axis});
  const Type type{values.dtype(), dims};
  return {&Builder::current().add({.op = kOneHot,
                                   .operands = {is_hot, unreduce(values, dims, {axis}), full(0, type)},
                                   .types = {type},
                                   .axes = {axis},
                                   .is_elementwise = true}),
          0};
}

}  // namespace lazuli::lower
