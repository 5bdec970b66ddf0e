// Sums, products, quotients, powers and rounding.
#include <algorithm>
#include <cmath>

#include "hlo/loop.h"
#include "hlo/rewrites.h"
#include "lower/lowering.h"
#include "lower/torch_behaviour.h"

namespace lazuli::lower {
namespace {

Value scaled(Value x, Value alpha) {
  require(alpha.dtype() != DType::kBool || x.dtype() == DType::kBool,
          "Boolean alpha only supported for Boolean results.");
  require(is_inexact(x.dtype()) || !is_inexact(alpha.dtype()),
          "For integral input tensors, argument alpha must not be a floating point number.");
  require(is_complex(x.dtype()) || !is_complex(alpha.dtype()),
          "For non-complex input tensors, argument alpha must not be a complex number.");
  return x * alpha;
}

Value add(Value x, Value y, Special<1.0> alpha) { return rewrites().addition(x + scaled(y, alpha)); }
LOWER(add, kPointwise);

void refuse_bools(std::span<const DType> dtypes) {
  require(
      std::ranges::count(dtypes, DType::kBool) == 0,
      "Subtraction, the `-` operator, with a bool tensor is not supported. Use the `^` or `logical_xor()` "
      "operator instead, or `~` or `logical_not()` to invert a mask.");
}

Value sub(Value x, Value y, Special<1.0> alpha) { return x - scaled(y, alpha); }
LOWER(sub, kPointwise, refuse_bools);

Value rsub(Value x, Value y, Special<1.0> alpha) { return sub(y, x, alpha); }
LOWER(rsub, kPointwise, refuse_bools);

LOWER_AS("mul", [](Value x, Value y) { return x * y; }, kPointwise);
LOWER_AS("div", [](Value x, Value y) { return x / y; }, kPointwiseToFloat);
LOWER_AS("reciprocal", [](Value x) { return 1 / x; }, kPointwiseToFloat);

Value neg(Value x) {
  require(x.dtype() != DType::kBool, torch_behaviour().negating_bools,
          "Negation, the `-` operator, on a bool tensor is not supported. If you are "
          "trying to invert a mask, use the `~` or `logical_not()` operator instead.");
  return -x;
}
LOWER(neg, kPointwiseExactly);

LOWER(abs, kPointwiseExactly);

// XLA keeps NaN and the sign of zero, and PyTorch does not.
Value sgn(Value x) { return is_float(x.dtype()) ? real_sign(x) : sign(x); }
LOWER(sgn, kPointwiseExactly);
LOWER_AS("sign", [](Value x) { return sgn(only_real(x)); }, kPointwiseExactly);

Value round_toward_zero(Value x) { return select(x < 0, ceil(x), floor(x)); }

template <Value (*kRound)(Value)>
Value rounded(Value x) {
  return is_integer(x.dtype()) ? x : kRound(x);
}
LOWER_AS("floor", rounded<floor>, kPointwiseExactly);
LOWER_AS("ceil", rounded<ceil>, kPointwiseExactly);
LOWER_AS("round", rounded<round_to_even>, kPointwiseExactly);
LOWER_AS("trunc", rounded<round_toward_zero>, kPointwiseExactly);

Value round_decimals(Value x, int64_t decimals) {
  const double scale = std::pow(10.0, std::abs(decimals));
  return decimals < 0 ? round_to_even(x / scale) * scale : round_to_even(x * scale) / scale;
}
LOWER_AS("round", round_decimals, kPointwise);

LOWER_AS("frac", [](Value x) { return x - round_toward_zero(x); }, kPointwise);

Value divisor(Value y) {
  if (is_integer(y.dtype())) fault_if(y == 0, ErrorKind::kRuntime, "ZeroDivisionError");
  return y;
}

Value fmod(Value x, Value y) { return x % divisor(y); }
LOWER(fmod, kPointwise);

// Whether a truncating division left a rest on the other side of zero from the divisor.
Value overshot(Value rest, Value y) { return (rest != 0) & ((rest < 0) != (y < 0)); }

Value remainder(Value x, Value y) {
  const Value rest = x % divisor(y);
  return select(overshot(rest, y), rest + y, rest);
}
LOWER(remainder, kPointwise);

// Python's rule for floats, under which the quotient agrees with the remainder where floor(x / y) would not.
Value floor_divide(Value x, Value y) {
  const Value rest = x % divisor(y);
  const Value correction = convert(overshot(rest, y), x.dtype());
  if (is_integer(x.dtype())) return x / y - correction;
  const Value quotient = (x - rest) / y - correction;
  const Value whole = floor(quotient);
  const Value nearest = select(quotient - whole > 0.5, whole + 1, whole);
  return select(y == 0, x / y, select(quotient == 0, (x / y) * 0.0, nearest));
}
LOWER(floor_divide, kPointwise);

Value div_rounding(Value x, Value y, const std::optional<std::string>& mode) {
  if (!mode) {
    if (!is_inexact(x.dtype())) throw Unsupported();
    return x / y;
  }
  require(mode == "floor" || mode == "trunc",
          "div expected rounding_mode to be one of None, 'trunc', or 'floor' but found '{}'", *mode);
  if (mode == "floor") return floor_divide(x, y);
  return is_integer(x.dtype()) ? x / divisor(y) : round_toward_zero(x / y);
}
LOWER_AS("div", div_rounding, kPointwise);

// XLA's integer power looks at six bits of the exponent.
Value integer_power(Value x, Value y) {
  Value result = full(1, {x.dtype(), broadcast_shapes(x.dims(), y.dims())});
  Value square = x;
  for (int64_t bit = 0; bit < 8 * byte_width(x.dtype()); ++bit) {
    result = select(((y >> bit) & 1) != 0, result * square, result);
    square = square * square;
  }
  if (is_unsigned(x.dtype())) return result;
  return select((y < 0) & (x != 1) & (x != -1), 0, result);
}

Value pow(Value x, Promoted<0.0, 1.0, 2.0, 3.0, 0.5, -0.5, -1.0, -2.0> y) {
  if (y.is(0)) return full(1, x.type());
  if (y.is(1)) return x;
  if (y.is(2)) return x * x;
  if (y.is(3)) return x * x * x;
  if (x.dtype() == DType::kBool) return x | ~convert(y, DType::kBool);
  if (is_integer(x.dtype())) return integer_power(x, convert(y, x.dtype()));
  if (y.is(0.5)) return sqrt(x);
  if (y.is(-0.5)) return rsqrt(x);
  if (y.is(-1)) return 1 / x;
  if (y.is(-2)) return 1 / (x * x);
  return power(x, y);
}

void check_exponent(Numbers numbers, DType dtype) {
  require(is_inexact(dtype) || numbers[1].value_or(0) >= 0,
          "Integers to negative integer powers are not allowed.");
}
LOWER(pow, kPointwise, check_exponent);

Value addcmul(Value x, Value first, Value second, Special<1.0> value) {
  return only_number(x) + first * value * second;
}
LOWER(addcmul, kPointwise);

Value addcdiv(Value x, Value numerator, Value denominator, Special<1.0> value) {
  return x + numerator * value / denominator;
}

void refuse_integer_quotient(std::span<const DType> dtypes) {
  require(is_inexact(dtypes[1]) || is_inexact(dtypes[2]),
          "Integer division with addcdiv is no longer supported");
}
LOWER(addcdiv, kPointwise, refuse_integer_quotient);

// From the nearer end, so that both ends are exact.
Value lerp(Value start, Value end, Value weight) {
  const Value near_start = abs(weight) < 0.5;
  return select(near_start, only_inexact(start), end) +
         select(near_start, weight, weight - 1) * (end - start);
}

void check_ends(std::span<const DType> dtypes) {
  require(dtypes[0] == dtypes[1], "expected dtype {} for `end` but got dtype {}", dtypes[0], dtypes[1]);
}
LOWER(lerp, kPointwise, check_ends);

Value gcd(Value x, Value y) {
  const Type type{only_if(is_integer(x.dtype()), x).dtype(), broadcast_shapes(x.dims(), y.dims())};
  const auto unfinished = [](const Values& pair) {
    return reduce_any(pair[1] != 0, range(0, pair[1].rank()));
  };
  const auto euclid = [](const Values& pair) {
    const Value done = pair[1] == 0;
    return Values{select(done, pair[0], pair[1]), select(done, 0, pair[0] % pair[1])};
  };
  return while_loop({full(abs(x), type), full(abs(y), type)}, unfinished, euclid)[0];
}
LOWER(gcd, kPointwiseExactly);

Value lcm(Value x, Value y) {
  const Value common = gcd(x, y);
  return select(common == 0, 0, abs(x / common * y));
}
LOWER(lcm, kPointwiseExactly);

}  // namespace
}  // namespace lazuli::lower
