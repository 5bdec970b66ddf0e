// Vector norms, and what is made of them: distances between rows, and weight normalisation.
#include <cmath>

#include "lower/lowering.h"
#include "lower/reduction.h"

namespace lazuli::lower {
namespace {

Value power_sum(Value x, double order, const Dims& axes) {
  if (order == 2) return reduce_sum(squared_magnitude(x), axes);
  return reduce_sum(order == 1 ? abs(x) : power(abs(x), order), axes);
}

Value norm_over(Value x, double order, const Dims& axes) {
  if (order == 0) return reduce_sum(convert(x != 0, real_dtype(x.dtype())), axes);
  if (product(pick(x.dims(), axes)) == 1) return reduce_sum(abs(x), axes);
  if (std::isinf(order)) return order > 0 ? maximum(reduce_max(abs(x), axes), 0) : reduce_min(abs(x), axes);
  const Value sum = power_sum(x, order, axes);
  return order == 1 ? sum : order == 2 ? sqrt(sum) : power(sum, 1 / order);
}

template <auto kReduce>
Value vector_norm(Value x, double order, const Dims& dim, bool keepdim, std::optional<DType> dtype) {
  require(is_inexact(x.dtype()), "Expected a floating point or complex tensor as input. Got {}", x.dtype());
  const DType result = dtype.value_or(x.dtype());
  require(is_inexact(result) && is_complex(result) == is_complex(x.dtype()) &&
              (result == x.dtype() || byte_width(result) > byte_width(x.dtype())),
          "the dtype of the input ({}) should be convertible without narrowing to the specified dtype ({})",
          x.dtype(), result);
  const Reduction over(x, dim, keepdim);
  require(over.count > 0 || (order >= 0 && !std::isinf(order)),
          "cannot compute the {} norm on an empty tensor because the operation does not have an identity",
          order);
  return over.finish(kReduce(convert(x, widened(result)), order, over.axes), real_dtype(result));
}
LOWER_AS("linalg_vector_norm", vector_norm<norm_over>, Strides::kContiguous);
LOWER_AS("linalg__powsum", vector_norm<power_sum>, Strides::kContiguous);

Value renorm(Value x, double order, int64_t dim, Scalar limit) {
  require(order > 0, "non-positive-norm not supported");
  require(x.rank() > 1, "input needs at least 2 dimensions, got {} dimensions", x.rank());
  const Dims axes = other_axes(x.rank(), {wrap_axis(dim, x.rank())});
  const Value norms = norm_over(only_inexact(x), order, axes);
  return x * unreduce(convert(select(norms > limit, limit / (norms + 1e-7), 1), x.dtype()), x.dims(), axes);
}

void check_norm_limit(Numbers numbers, DType /*dtype*/) {
  require(numbers[3] >= 0, "expected maxnorm to be >= 0 but got {}", *numbers[3]);
}
LOWER(renorm, Promote::kSame, Strides::kContiguous, check_norm_limit);

Value embedding_renorm(Value weight, AsIs indices, Scalar limit, double order) {
  require(weight.rank() == 2, "'weight' must be 2-D");
  const Value rows = unsqueeze(wrapped_index(flatten(only_index(indices)), weight.size(0)), 1);
  return scatter(weight, rows, {0}, renorm(gather(weight, rows, {0}), order, 0, limit), replace);
}
LOWER(embedding_renorm, Promote::kSame, Strides::kLikeFirst);

// Of every row of x from every row of y: [..., x's row, y's row, column].
Value differences(Value x, Value y) {
  require(only_float(x).rank() >= 2 && y.rank() >= 2 && x.size(-1) == y.size(-1),
          "expected two matrices, or batches of them, with the same number of columns, but got {} and {}",
          x.dims(), y.dims());
  return unsqueeze(x, x.rank() - 1) - unsqueeze(y, y.rank() - 2);
}

Value cdist(Value x, Value y, double order, Unused /*compute_mode*/) {
  require(order >= 0, "only supports non-negative p values");
  const Value all = differences(x, y);
  return norm_over(all, order, {all.rank() - 1});
}
LOWER_AS("_cdist_forward", cdist, Promote::kSame, Strides::kContiguous);

Value cdist_backward(Value grad, Value x, Value y, double order, Value distances) {
  const Value all = differences(x, y), distance = unsqueeze(distances, distances.rank());
  Value slope = real_sign(all);
  if (order == 0) {
    slope = full(0, all.type());
  } else if (std::isinf(order)) {
    slope = select(abs(all) == distance, slope, 0);
  } else if (order != 1) {
    slope = select(all == 0, 0, order == 2 ? all / distance : slope * power(abs(all) / distance, order - 1));
  }
  return reduce_sum(slope * unsqueeze(grad, grad.rank()), {all.rank() - 2});
}
LOWER_AS("_cdist_backward", cdist_backward, Promote::kSame, Strides::kContiguous);

// Where pdist's result keeps each pair of rows, as coordinates. A row paired with itself is out of range.
Value pair_positions(int64_t rows) {
  const Type matrix{DType::kInt64, {rows, rows}};
  const Value first = minimum(iota(matrix, 0), iota(matrix, 1)),
              second = maximum(iota(matrix, 0), iota(matrix, 1));
  return unsqueeze(select(first == second, -1, first * (2 * rows - 3 - first) / 2 + second - 1), 2);
}

Value pdist(Value x, double order) {
  require(x.rank() == 2, "only supports 2D tensors, got: {}D", x.rank());
  const int64_t rows = x.size(0);
  return scatter(full(0, {x.dtype(), {rows * (rows - 1) / 2}}), pair_positions(rows), {0},
                 cdist(x, x, order, {}), replace);
}
LOWER_AS("_pdist_forward", pdist, Promote::kSame, Strides::kContiguous);

Value pdist_backward(Value grad, Value x, double order, Value distances) {
  const Value at = pair_positions(x.size(0));
  return cdist_backward(gather(grad, at, {0}), x, x, order, gather(distances, at, {0}));
}
LOWER_AS("_pdist_backward", pdist_backward, Promote::kSame, Strides::kContiguous);

// The norms are kept in float32 for a 16-bit weight.
Values weight_norm(Value direction, Value length, int64_t dim) {
  const Dims axes = other_axes(direction.rank(), {dim});
  const Value norms = reshape(norm_over(widen(only_float(direction)), 2, axes), length.dims());
  const Value factor = unreduce(convert(length, norms.dtype()) / norms, direction.dims(), axes);
  return {convert(widen(direction) * factor, direction.dtype()), norms};
}
LOWER_AS("_weight_norm_interface", weight_norm, Strides::kContiguous);

Values weight_norm_backward(Value grad, Value direction, Value length, Value norms, int64_t dim) {
  const Dims axes = other_axes(direction.rank(), {dim});
  const auto spread = [&](Value x) { return unreduce(convert(x, widened(grad.dtype())), grad.dims(), axes); };
  const Value unit = widen(direction) / spread(norms);
  const Value length_grad = reduce_sum(widen(grad) * unit, axes);
  const Value direction_grad = spread(length) / spread(norms) * (widen(grad) - unit * spread(length_grad));
  return {convert(direction_grad, direction.dtype()),
          reshape(convert(length_grad, length.dtype()), length.dims())};
}
LOWER_AS("_weight_norm_interface_backward", weight_norm_backward, Strides::kContiguous);

}  // namespace
}  // namespace lazuli::lower
