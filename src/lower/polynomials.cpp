// The classical orthogonal polynomials, by their three-term recurrences. Each element has its own degree.
#include <limits>

#include "hlo/loop.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

// A loop takes one round for each degree.
constexpr int64_t kHighestDegree = 1 << 20;

// As PyTorch's cast leaves it. The polynomials of negative degree are zero.
Value whole_degree(Value degree) { return select((degree > -1) & (degree < 0x1p63), floor(abs(degree)), -1); }

// Gives the polynomial of degree k + 1 from those of degrees k and k - 1.
using Recurrence = Value (*)(Value x, Value k, Value last, Value before);

// `linear` is the polynomial of degree 1, and that of degree 0 is 1.
Value recur(Value x, Value degree, Value linear, Recurrence next) {
  enum State : uint8_t { kRound, kLast, kBefore, kX, kDegree };
  const Dims dims = broadcast_shapes(x.dims(), degree.dims());
  const Value is_too_high = degree > kHighestDegree;
  fault_if(is_too_high, ErrorKind::kValue, fmt::format("the degree may be at most {}", kHighestDegree));
  const auto is_due = [](const Values& now) { return (now[kRound] < now[kDegree]) & ~is_nan(now[kLast]); };
  const Values last = while_loop(
      {constant(1.0, x.dtype()), broadcast_to(linear, dims), full(1, {x.dtype(), dims}), x,
       select(is_too_high, 0, degree)},
      [&](const Values& now) { return reduce_any(is_due(now), range(0, std::ssize(dims))); },
      [&](const Values& now) {
        const Value higher = next(now[kX], now[kRound], now[kLast], now[kBefore]);
        return Values{now[kRound] + 1, select(is_due(now), higher, now[kLast]), now[kLast], now[kX],
                      now[kDegree]};
      });
  return select(degree < 0, 0, select(degree == 0, 1, last[kLast]));
}

Value sign_at_minus_one(Value degree) { return 1 - 2 * (degree % 2); }

enum class Family : uint8_t { kT, kU, kV, kW };

// On [-1, 1] it is a wave, which needs no loop.
template <Family kFamily>
Value chebyshev_wave(Value x, Value degree) {
  const DType wide = widest_float(x.dtype());
  const Value n = convert(degree, wide), angle = unary("chlo.acos", convert(x, wide));
  const Value sign = sign_at_minus_one(n);
  const auto with_ends = [&](Value inside, Value at_one, Value at_minus_one) {
    return convert(select(x == 1, at_one, select(x == -1, sign * at_minus_one, inside)), x.dtype());
  };
  if (kFamily == Family::kT) return with_ends(cos(n * angle), 1, 1);
  if (kFamily == Family::kU) return with_ends(sin((n + 1) * angle) / sin(angle), n + 1, n + 1);
  if (kFamily == Family::kV) return with_ends(cos((n + 0.5) * angle) / cos(angle / 2), 1, 2 * n + 1);
  return with_ends(sin((n + 0.5) * angle) / sin(angle / 2), 2 * n + 1, 1);
}

template <Family kFamily, bool kIsShifted>
Value chebyshev(Value x, Value degree) {
  constexpr int64_t kHighestByRecurrence = 8;
  if (kIsShifted) x = x + x - 1;
  degree = whole_degree(degree);
  const Value is_wave = (degree > kHighestByRecurrence) & (abs(only_float(x)) <= 1);
  const Value linear = kFamily == Family::kT ? x
                                             : x + x +
                                                   (kFamily == Family::kV   ? -1
                                                    : kFamily == Family::kW ? 1
                                                                            : 0);
  return select(
      is_wave, chebyshev_wave<kFamily>(x, degree),
      recur(x, select(is_wave, 0, degree), linear,
            [](Value at, Value /*k*/, Value last, Value before) { return (at + at) * last - before; }));
}
LOWER_AS("special_chebyshev_polynomial_t", chebyshev<Family::kT, false>, kPointwiseToFloat);
LOWER_AS("special_chebyshev_polynomial_u", chebyshev<Family::kU, false>, kPointwiseToFloat);
LOWER_AS("special_chebyshev_polynomial_v", chebyshev<Family::kV, false>, kPointwiseToFloat);
LOWER_AS("special_chebyshev_polynomial_w", chebyshev<Family::kW, false>, kPointwiseToFloat);
LOWER_AS("special_shifted_chebyshev_polynomial_t", chebyshev<Family::kT, true>, kPointwiseToFloat);
LOWER_AS("special_shifted_chebyshev_polynomial_u", chebyshev<Family::kU, true>, kPointwiseToFloat);
LOWER_AS("special_shifted_chebyshev_polynomial_v", chebyshev<Family::kV, true>, kPointwiseToFloat);
LOWER_AS("special_shifted_chebyshev_polynomial_w", chebyshev<Family::kW, true>, kPointwiseToFloat);

// The physicists' for a scale of 2, and the probabilists' for 1.
template <int kScale>
Value hermite(Value x, Value degree) {
  degree = whole_degree(degree);
  // PyTorch gives up beyond these.
  const Value is_beyond = degree > (only_float(x).dtype() == DType::kFloat64 ? 512 : 128);
  return select(
      is_beyond, std::numeric_limits<double>::quiet_NaN(),
      recur(x, select(is_beyond, 0, degree), kScale * x, [](Value at, Value k, Value last, Value before) {
        return (kScale * at) * last - (kScale * k) * before;
      }));
}
LOWER_AS("special_hermite_polynomial_h", hermite<2>, kPointwiseToFloat);
LOWER_AS("special_hermite_polynomial_he", hermite<1>, kPointwiseToFloat);

Value special_laguerre_polynomial_l(Value x, Value degree) {
  degree = whole_degree(degree);
  return recur(x, select(only_float(x) == 0, minimum(degree, 0), degree), 1 - x,
               [](Value at, Value k, Value last, Value before) {
                 return ((k + k + (1 - at)) * last - k * before) / (k + 1);
               });
}
LOWER(special_laguerre_polynomial_l, kPointwiseToFloat);

Value special_legendre_polynomial_p(Value x, Value degree) {
  degree = whole_degree(degree);
  // At both ends only the degree's parity matters.
  return recur(x, select(abs(only_float(x)) == 1, degree % 2, degree), x,
               [](Value at, Value k, Value last, Value before) {
                 return ((k + k + 1) * at * last - k * before) / (k + 1);
               });
}
LOWER(special_legendre_polynomial_p, kPointwiseToFloat);

}  // namespace
}  // namespace lazuli::lower
