// Comparisons, the choices that follow from them, and logic.
#include <cmath>

#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

LOWER_AS("eq", [](Value x, Value y) { return x == y; }, kPointwiseExactly);
LOWER_AS("ne", [](Value x, Value y) { return x != y; }, kPointwiseExactly);
LOWER_AS("lt", [](Value x, Value y) { return x < y; }, kPointwiseExactly);
LOWER_AS("le", [](Value x, Value y) { return x <= y; }, kPointwiseExactly);
LOWER_AS("gt", [](Value x, Value y) { return x > y; }, kPointwiseExactly);
LOWER_AS("ge", [](Value x, Value y) { return x >= y; }, kPointwiseExactly);
LOWER_AS("isnan", is_nan, kPointwiseExactly);

Value equals_infinity(Value x, Value infinity) {
  return is_float(only_real(x).dtype()) ? x == infinity : full(0, {DType::kBool, x.dims()});
}
LOWER_AS("isposinf", [](Value x) { return equals_infinity(x, highest(x.dtype())); }, kPointwiseExactly);
LOWER_AS("isneginf", [](Value x) { return equals_infinity(x, lowest(x.dtype())); }, kPointwiseExactly);

LOWER(maximum, kPointwiseExactly);
LOWER(minimum, kPointwiseExactly);
LOWER_AS("fmax", [](Value x, Value y) { return select(is_nan(y) | (x >= y), x, y); }, kPointwiseExactly);
LOWER_AS("fmin", [](Value x, Value y) { return select(is_nan(y) | (x <= y), x, y); }, kPointwiseExactly);

// A bound that wrapped around would clamp to the wrong side.
void check_bounds(Numbers bounds, DType dtype) {
  if (!is_integer(dtype)) return;
  const double end = std::ldexp(1.0, static_cast<int>(8 * byte_width(dtype)) - (is_signed(dtype) ? 1 : 0));
  for (const std::optional<double>& bound : bounds) {
    require(!bound || (-end <= *bound && *bound <= end - 1),
            "{} cannot be converted to type {} without overflow", bound.value_or(0), dtype);
  }
}
LOWER_AS("clamp_min", maximum, kPointwiseExactly, Bounds::kSome, check_bounds);
LOWER_AS("clamp_max", minimum, kPointwiseExactly, Bounds::kSome, check_bounds);

Value clamp_between(Value x, Value low, Value high) {
  require(low.defined() || high.defined(), "At least one of 'min' or 'max' must not be None");
  if (low.defined()) x = maximum(x, low);
  return high.defined() ? minimum(x, high) : x;
}
LOWER_AS("clamp", clamp_between, kPointwiseExactly, Bounds::kSome, check_bounds);

Value heaviside(Value x, Value at_zero) { return select(x == 0, at_zero, convert(x > 0, x.dtype())); }
LOWER(heaviside, Promote::kSame, Strides::kElementwise);

Value isin(Value elements, Value candidates, Unused /*assume_unique*/, bool invert) {
  const Value matches = unsqueeze(only_real(only_number(elements)), elements.rank()) == flatten(candidates);
  return reduce_any(matches, {elements.rank()}) != invert;
}
LOWER(isin, Promote::kExactly, Strides::kContiguous);

Value where(AsIs condition, Value if_true, Value if_false) {
  require(condition.dtype() == DType::kBool || condition.dtype() == DType::kUInt8,
          "expected condition to be a boolean tensor, but got a tensor with dtype {}", condition.dtype());
  return select(convert(condition, DType::kBool), if_true, if_false);
}
LOWER(where, kPointwiseExactly);

Value masked_fill(Value x, AsIs mask, Element value) {
  require(mask.dtype() == DType::kBool, "only supports boolean masks, but got mask with dtype {}",
          mask.dtype());
  require(value.rank() == 0,
          "only supports a 0-dimensional value tensor, but got tensor with {} dimension(s).", value.rank());
  if (is_complex(value.dtype()) && !is_complex(x.dtype()) && x.dtype() != DType::kBool)
    fault_if(imag(value) != 0, ErrorKind::kRuntime,
             fmt::format("value cannot be converted to type {} without overflow", x.dtype()));
  return select(mask, convert(value, x.dtype()), x);
}
LOWER(masked_fill, Strides::kContiguous, Overlap::kAllowed);

Value truth(Value x) { return convert(x, DType::kBool); }
LOWER_AS("logical_not", [](Value x) { return ~truth(x); }, kPointwiseExactly);
LOWER_AS("logical_and", [](Value x, Value y) { return truth(x) & truth(y); }, kPointwiseExactly);
LOWER_AS("logical_or", [](Value x, Value y) { return truth(x) | truth(y); }, kPointwiseExactly);
LOWER_AS("logical_xor", [](Value x, Value y) { return truth(x) ^ truth(y); }, kPointwiseExactly);

LOWER_AS("bitwise_not", [](Value x) { return ~x; }, kPointwiseExactly);
LOWER_AS("bitwise_and", [](Value x, Value y) { return x & y; }, kPointwiseExactly);
LOWER_AS("bitwise_or", [](Value x, Value y) { return x | y; }, kPointwiseExactly);
LOWER_AS("bitwise_xor", [](Value x, Value y) { return x ^ y; }, kPointwiseExactly);

Value shift_left(Value x, Value y) { return x << y; }
LOWER_AS("bitwise_left_shift", shift_left, kPointwiseExactly);
LOWER_AS("__lshift__", shift_left, kPointwiseExactly);
LOWER_AS("__ilshift__", shift_left, kPointwiseExactly);

Value shift_right(Value x, Value y) { return x >> y; }
LOWER_AS("bitwise_right_shift", shift_right, kPointwiseExactly);
LOWER_AS("__rshift__", shift_right, kPointwiseExactly);
LOWER_AS("__irshift__", shift_right, kPointwiseExactly);

}  // namespace
}  // namespace lazuli::lower
