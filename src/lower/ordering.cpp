// Extremes and their positions.
#include "lower/ordering.h"

#include "hlo/rewrites.h"
#include "lower/lowering.h"
#include "lower/reduction.h"

namespace lazuli::lower {

Body keep_extreme(Extreme extreme) {
  return [extreme](const Values& pairs) {
    const Value x = pairs[0], x_at = pairs[1], y = pairs[2], y_at = pairs[3];
    const Value better = (extreme == Extreme::kMax ? x > y : x < y) | (is_nan(x) & ~is_nan(y));
    const Value tied = (x == y) | (is_nan(x) & is_nan(y));
    const Value keep = better | (tied & (x_at < y_at));
    return Values{select(keep, x, y), select(keep, x_at, y_at)};
  };
}

namespace {

using enum Extreme;

Reduction of_something(Value x, const Dims& dim, bool keepdim) {
  Reduction over(only_real(x), dim, keepdim);
  require(over.count > 0 || !dim.empty(),
          "Expected reduction dim to be specified for input.numel() == 0. Specify the reduction dim with the "
          "'dim' argument.");
  require(over.count > 0, ErrorKind::kIndex, "Expected reduction dim {} to have non-zero size.", dim);
  return over;
}

template <Extreme kExtreme>
Value extreme_over(Value x, const Dims& dim, bool keepdim) {
  const Reduction over = of_something(x, dim, keepdim);
  return reshape((kExtreme == kMax ? reduce_max : reduce_min)(x, over.axes), over.dims);
}
LOWER_AS("amax", extreme_over<kMax>, Strides::kContiguous);
LOWER_AS("amin", extreme_over<kMin>, Strides::kContiguous);
LOWER_AS("max", [](Value x) { return extreme_over<kMax>(x, {}, false); }, Strides::kContiguous);
LOWER_AS("min", [](Value x) { return extreme_over<kMin>(x, {}, false); }, Strides::kContiguous);

template <Extreme kExtreme>
Values extreme_along(Value x, int64_t dim, bool keepdim) {
  const Reduction over = of_something(x, {dim}, keepdim);
  const int64_t axis = wrap_axis(dim, x.rank());
  x = at_least_1d(x);
  const DType index = index_dtype(x.size(axis));
  const Values found = reduce({x, iota({index, x.dims()}, axis)},
                              {(kExtreme == kMax ? lowest : highest)(x.dtype()), highest(index)}, {axis},
                              keep_extreme(kExtreme));
  return {reshape(found[0], over.dims), reshape(convert(found[1], DType::kInt64), over.dims)};
}
LOWER_AS("max", extreme_along<kMax>, Strides::kContiguous);
LOWER_AS("min", extreme_along<kMin>, Strides::kContiguous);

template <Extreme kExtreme>
Value position_of(Value x, std::optional<int64_t> dim, bool keepdim) {
  require(x.dtype() != DType::kBool, "does not support bool input");
  if (kExtreme == kMax && dim && x.rank() > 0) {
    const Value own = rewrites().argmax(x, wrap_axis(*dim, x.rank()));
    if (own.defined()) return reshape(own, of_something(x, {*dim}, keepdim).dims);
  }
  if (dim) return extreme_along<kExtreme>(x, *dim, keepdim)[1];
  require(x.numel() > 0, ErrorKind::kIndex, "Expected reduction dim to be specified for input.numel() == 0.");
  return reshape(extreme_along<kExtreme>(flatten(x), 0, false)[1], Dims(keepdim ? x.rank() : 0, 1));
}
LOWER_AS("argmax", position_of<kMax>, Strides::kContiguous);
LOWER_AS("argmin", position_of<kMin>, Strides::kContiguous);

Values aminmax(Value x, std::optional<int64_t> dim, bool keepdim) {
  const Dims dims = dim ? Dims{*dim} : Dims{};
  return {extreme_over<kMin>(x, dims, keepdim), extreme_over<kMax>(x, dims, keepdim)};
}
LOWER(aminmax, Strides::kContiguous);

}  // namespace
}  // namespace lazuli::lower
