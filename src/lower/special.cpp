// The gamma and zeta functions' relatives, modified Bessel functions, and the tails of the normal
// distribution.
#include <cmath>
#include <limits>
#include <numbers>

#include "hlo/loop.h"
#include "lower/lowering.h"
#include "lower/transcendental.h"

namespace lazuli::lower {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

LOWER(lgamma, kPointwiseToFloat);

Value digamma(Value x) { return select(x == 0, -1 / x, unary("chlo.digamma", only_float(x))); }
LOWER(digamma, kPointwiseToFloat);

// Hurwitz's. XLA's holds only for a positive q, so the terms below zero are mirrored.
Value zeta(Value x, Value q) {
  const auto from = [&](Value start) {
    const Value first = power(start, -x);
    // Its corrections overflow where the first term is all that counts.
    return select(first + power(start + 1, -x) * (1 + (start + 1) / (x - 1)) == first, first,
                  binary("chlo.zeta", x, start));
  };
  const Value fraction = q - floor(q), mirrored = from(1 - fraction) - from(1 - q);
  const Value sum =
      from(select(q > 0, q, fraction)) + select(q > 0, 0, select(x % 2 == 1, -mirrored, mirrored));
  const Value is_pole = (x == 1) | (~(x < 1) & (q <= 0) & (q == floor(q)));
  const Value is_undefined = (x < 1) | ((q <= 0) & (x != floor(x))) | ((x == kInfinity) & (q > 1));
  return select(is_pole, kInfinity, select(is_undefined, kNan, sum));
}

Value special_zeta(Value x, Value q) {
  const DType wide = widest_float(only_float(x).dtype());
  return convert(zeta(convert(x, wide), convert(q, wide)), x.dtype());
}
LOWER(special_zeta, kPointwiseToFloat);

Value polygamma(int64_t order, Value x) {
  require(order >= 0, "polygamma(n, x) does not support negative n.");
  if (order == 0) return digamma(x);
  if (order > 1)
    return (order % 2 == 1 ? 1 : -1) * std::tgamma(order + 1) *
           special_zeta(constant(order + 1.0, x.dtype()), x);
  // The reflection formula, then a walk up to where the asymptotic series holds.
  const Value wide = convert(only_float(x), widest_float(x.dtype())), is_reflected = wide < 0.5;
  Value at = select(is_reflected, 1 - wide, wide), sum = 0;
  for (int step = 0; step < 16; ++step, at = at + 1) sum = sum + 1 / (at * at);
  const Value t = 1 / (at * at), sine = sin(std::numbers::pi * wide);
  sum =
      sum +
      (1 + 0.5 / at + t * (1.0 / 6 - t * (1.0 / 30 - t * (1.0 / 42 - t * (1.0 / 30 - t * (5.0 / 66)))))) / at;
  return convert(select(is_reflected, std::numbers::pi * std::numbers::pi / (sine * sine) - sum, sum),
                 x.dtype());
}
LOWER(polygamma, kPointwiseToFloat);

Value special_entr(Value x) { return select(x < 0, -kInfinity, -times_log(x, log(x))); }
LOWER(special_entr, kPointwiseToFloat);

// Below this, the power series of I0 and I1 reach double precision; above it, their asymptotic series do.
constexpr double kBesselSplit = 20;
constexpr int kPowerTerms = 38, kAsymptoticTerms = 24;

// I(x) when `kScaled` is false, and otherwise I(x) exp(-|x|).
template <int kOrder, bool kScaled>
Value modified_bessel(Value x) {
  const Value size = abs(only_float(x)), quarter_square = x * x / 4, inverse = 1 / size;
  Value near = 1.0, far = 1.0;
  for (int k = kPowerTerms; k > 0; --k) near = 1 + near * quarter_square * (1.0 / (k * (k + kOrder)));
  for (int k = kAsymptoticTerms; k > 0; --k)
    far = 1 + far * inverse * (((2 * k - 1) * (2 * k - 1) - 4 * kOrder) / (8.0 * k));
  far = far * rsqrt(2 * std::numbers::pi * size);
  if (kOrder == 1) {
    near = near * x / 2;
    far = far * real_sign(x);
  }
  return kScaled ? select(size < kBesselSplit, near * exp(-size), far)
                 : select(size < kBesselSplit, near, far * exp(size));
}
LOWER_AS("i0", modified_bessel<0, false>, kPointwiseToFloat);
LOWER_AS("special_i0e", modified_bessel<0, true>, kPointwiseToFloat);
LOWER_AS("special_i1", modified_bessel<1, false>, kPointwiseToFloat);
LOWER_AS("special_i1e", modified_bessel<1, true>, kPointwiseToFloat);
LOWER_AS("special_modified_bessel_i0", modified_bessel<0, false>, kPointwiseToFloat);
LOWER_AS("special_modified_bessel_i1", modified_bessel<1, false>, kPointwiseToFloat);

// exp(x^2) erfc(x), by Laplace's continued fraction where the two factors would leave the range of floats.
Value special_erfcx(Value x) {
  constexpr int kDepth = 24;
  Value fraction = only_float(x);
  for (int k = kDepth; k > 0; --k) fraction = x + (k / 2.0) / fraction;
  return select(x < 4, exp(x * x) * unary("chlo.erfc", x), std::numbers::inv_sqrtpi / fraction);
}
LOWER(special_erfcx, kPointwiseToFloat);

Value special_log_ndtr(Value x) {
  const Value t = only_float(x) * (std::numbers::sqrt2 / 2);
  return select(x < -1, log(special_erfcx(-t) / 2) - t * t, log1p(-unary("chlo.erfc", t) / 2));
}
LOWER(special_log_ndtr, kPointwiseToFloat);

// In the tails 2p - 1 has lost p's digits, so there Newton's method inverts the logarithm of `ndtr`.
Value special_ndtri(Value given) {
  constexpr double kTail = 0.02;
  constexpr int kSteps = 4;
  const Value p = convert(only_float(given), widest_float(given.dtype())), tail = minimum(p, 1 - p);
  // The iterate is |x| / sqrt(2).
  const Value depth = -log(tail), guess = sqrt(depth - log(4 * std::numbers::pi * depth) / 2);
  const Value found = for_loop(kSteps, {guess, depth}, [](Value /*round*/, const Values& state) {
    const Value t = state[0], scaled = special_erfcx(t);
    return Values{t + (log(scaled / 2) - t * t + state[1]) * scaled * (0.5 / std::numbers::inv_sqrtpi),
                  state[1]};
  })[0];
  const Value size = select(tail == 0, kInfinity, found);
  return convert(std::numbers::sqrt2 *
                     select(tail < kTail, select(p < 0.5, -size, size), unary("chlo.erf_inv", 2 * p - 1)),
                 given.dtype());
}
LOWER(special_ndtri, kPointwiseToFloat);

}  // namespace
}  // namespace lazuli::lower
