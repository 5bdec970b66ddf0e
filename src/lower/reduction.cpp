// Sums, means and variances, and the logical reductions.
#include "lower/reduction.h"

#include <algorithm>

#include "lower/lowering.h"
#include "lower/torch_behaviour.h"

namespace lazuli::lower {

Reduction::Reduction(Value x, const Dims& dim, bool keepdim)
    : axes(dim.empty() ? range(0, x.rank()) : wrap_axes(dim, x.rank())),
      dims(keepdim ? ones_at(x.dims(), axes) : pick(x.dims(), other_axes(x.rank(), axes))),
      count(product(pick(x.dims(), axes))) {}

Value accumulated(Value x, std::optional<DType> dtype) {
  return convert(x, dtype.value_or(is_inexact(x.dtype()) ? x.dtype() : DType::kInt64));
}

namespace {

Value sum(Value x, const Dims& dim, bool keepdim, std::optional<DType> dtype) {
  const Reduction over(x, dim, keepdim);
  x = accumulated(x, dtype);
  return over.finish(reduce_sum(widen(x), over.axes), x.dtype());
}
LOWER(sum, Strides::kContiguous);
LOWER_AS(
    "sum", [](Value x, std::optional<DType> dtype) { return sum(x, {}, false, dtype); },
    Strides::kContiguous);

Value nansum(Value x, const Dims& dim, bool keepdim, std::optional<DType> dtype) {
  return sum(select(is_nan(x), 0, x), dim, keepdim, dtype);
}
LOWER(nansum, Strides::kContiguous);

Value count_nonzero(Value x, const Dims& dim) { return sum(x != 0, dim, false, std::nullopt); }
LOWER(count_nonzero, Strides::kContiguous);

Value trace(Value x) {
  require(x.rank() == 2, "expected a matrix, but got tensor with dim {}", x.rank());
  const Value diagonal = unsqueeze(positions(std::min(x.size(0), x.size(1))), 1);
  return sum(gather(x, concatenate({diagonal, diagonal}, 1), {0, 1}), {}, false, std::nullopt);
}
LOWER(trace, Strides::kContiguous);

Value product_over(Value x, const Dims& dim, bool keepdim, std::optional<DType> dtype) {
  const Reduction over(x, dim, keepdim);
  x = accumulated(x, dtype);
  return over.finish(reduce(widen(x), 1, over.axes, std::multiplies()), x.dtype());
}

Value prod(Value x, int64_t dim, bool keepdim, std::optional<DType> dtype) {
  return product_over(x, {dim}, keepdim, dtype);
}
LOWER(prod, Strides::kContiguous);

Value prod_all(Value x, std::optional<DType> dtype) { return product_over(x, {}, false, dtype); }
LOWER_AS("prod", prod_all, Strides::kContiguous);

Value mean(Value x, const Dims& dim, bool keepdim, std::optional<DType> dtype) {
  const DType result = dtype.value_or(x.dtype());
  require(is_inexact(result), torch_behaviour().integers_for_floats,
          "could not infer output dtype. {} dtype must be either a floating point or complex "
          "dtype. Got: {}",
          dtype ? "Optional" : "Input", result);
  const Reduction over(x, dim, keepdim);
  return over.finish(mean_over(convert(x, widened(result)), over.axes), result);
}
LOWER(mean, Strides::kContiguous);

Value mean_all(Value x, std::optional<DType> dtype) { return mean(x, {}, false, dtype); }
LOWER_AS("mean", mean_all, Strides::kContiguous);

Values var_mean(Value x, const Dims& dim, std::optional<double> correction, bool keepdim) {
  require(is_inexact(x.dtype()), "only supports floating point and complex dtypes, but got {}", x.dtype());
  const Reduction over(x, dim, keepdim);
  const Value center = mean_over(x, over.axes);
  const Value squares = reduce_sum(squared_magnitude(x - unreduce(center, x.dims(), over.axes)), over.axes);
  const double freedom = std::max(0.0, static_cast<double>(over.count) - correction.value_or(1));
  return {reshape(squares / freedom, over.dims), reshape(center, over.dims)};
}
LOWER(var_mean, Promote::kSame, Strides::kContiguous);

Values std_mean(Value x, const Dims& dim, std::optional<double> correction, bool keepdim) {
  const Values moments = var_mean(x, dim, correction, keepdim);
  return {sqrt(moments[0]), moments[1]};
}
LOWER(std_mean, Promote::kSame, Strides::kContiguous);

template <auto kWithMean>
Value without_mean(Value x, const Dims& dim, std::optional<double> correction, bool keepdim) {
  return kWithMean(x, dim, correction, keepdim)[0];
}
LOWER_AS("var", without_mean<var_mean>, Promote::kSame, Strides::kContiguous);
LOWER_AS("std", without_mean<std_mean>, Promote::kSame, Strides::kContiguous);

// Unlike the other reductions, these take an empty list of dimensions literally. Bytes stay bytes.
template <auto kReduce>
Value logical_over(Value x, const std::optional<Dims>& dim, bool keepdim) {
  const DType dtype = x.dtype() == DType::kUInt8 ? DType::kUInt8 : DType::kBool;
  if (dim && dim->empty()) return convert(convert(x, DType::kBool), dtype);
  const Reduction over(x, dim.value_or(Dims{}), keepdim);
  return over.finish(kReduce(x, over.axes), dtype);
}

template <auto kReduce>
Value logical_along(Value x, int64_t dim, bool keepdim) {
  return logical_over<kReduce>(x, Dims{dim}, keepdim);
}

template <auto kReduce>
Value logical_over_all(Value x) {
  return logical_over<kReduce>(x, std::nullopt, false);
}

LOWER_AS("any", logical_over<reduce_any>, Strides::kContiguous);
LOWER_AS("any", logical_along<reduce_any>, Strides::kContiguous);
LOWER_AS("any", logical_over_all<reduce_any>, Strides::kContiguous);
LOWER_AS("all", logical_over<reduce_all>, Strides::kContiguous);
LOWER_AS("all", logical_along<reduce_all>, Strides::kContiguous);
LOWER_AS("all", logical_over_all<reduce_all>, Strides::kContiguous);

}  // namespace
}  // namespace lazuli::lower
