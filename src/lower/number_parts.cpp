// The parts of a number: sign, exponent and neighbours, and the real and imaginary parts.
#include <limits>
#include <numbers>

#include "lower/lowering.h"
#include "lower/torch_behaviour.h"

namespace lazuli::lower {
namespace {

Value bits_of(Value x) { return bitcast(x, unsigned_dtype(byte_width(x.dtype()))); }

Value signbit(Value x) {
  if (!is_float(only_real(x).dtype())) return x < 0;
  return (bits_of(x) >> (8 * byte_width(x.dtype()) - 1)) != 0;
}
LOWER(signbit, kPointwiseExactly);

Value copysign(Value x, Value y) { return select(signbit(y), -abs(x), abs(x)); }
LOWER(copysign, kPointwiseToFloat);

Value nextafter(Value x, Value y) { return binary("chlo.next_after", only_float(x), y); }
LOWER(nextafter, kPointwiseExactly);

Values frexp(Value x) {
  const bool is_double = only_float(x).dtype() == DType::kFloat64;
  const int64_t fraction_bits = is_double ? 52 : 23, all_ones = is_double ? 0x7FF : 0xFF,
                of_half = all_ones / 2 - 1;
  const Value field = (bits_of(x) >> fraction_bits) & all_ones;
  const Value mantissa = bitcast(bits_of(x) ^ ((field ^ of_half) << fraction_bits), x.dtype());
  const Value is_special = (field == 0) | (field == all_ones);
  return {select(is_special, x, mantissa), select(is_special, 0, convert(field, DType::kInt32) - of_half)};
}
LOWER(frexp, Promote::kSame, Strides::kElementwise);

double largest_finite(DType dtype) {
  switch (dtype) {
    using enum DType;
      // clang-format off
    case kFloat8E4M3FN: return 448;
    case kFloat8E4M3FNUZ: return 240;
    case kFloat8E5M2: case kFloat8E5M2FNUZ: return 57344;
    case kFloat8E8M0FNU: return 0x1p127;
    case kFloat16: return 65504;
    case kBFloat16: return 0x1.FEp127;
    case kFloat32: return std::numeric_limits<float>::max();
    default: return std::numeric_limits<double>::max();
      // clang-format on
  }
}

Value nan_to_num(Value x, Scalar nan, Scalar above, Scalar below) {
  if (is_complex(x.dtype()))
    return make_complex(nan_to_num(real(x), nan, above, below), nan_to_num(imag(x), nan, above, below));
  if (!is_float(x.dtype())) return x;
  const auto given_or = [](Value given, double otherwise) {
    return given.defined() ? given : Value(otherwise);
  };
  const double largest = largest_finite(x.dtype());
  const Value end = select(x > 0, given_or(above, largest), given_or(below, -largest));
  return select(is_finite(x), x, select(is_nan(x), given_or(nan, 0), end));
}
LOWER(nan_to_num, kPointwiseExactly);

Value angle(Value x) {
  if (is_complex(x.dtype())) return atan2(imag(x), real(x));
  const Value is_negative = torch_behaviour().angle_reads_sign_bit ? signbit(x) : x < 0;
  return select(is_nan(x), x, select(is_negative, std::numbers::pi, 0.0));
}
LOWER(angle, kPointwiseToFloat);

Value from_parts(Value real_part, Value imaginary_part) {
  const bool are_floats = is_float(real_part.dtype()) && is_float(imaginary_part.dtype());
  require(are_floats && real_part.dtype() == imaginary_part.dtype(),
          are_floats ? ErrorKind::kRuntime : torch_behaviour().integers_for_floats,
          "Expected both inputs to be Float or Double tensors of one dtype, but got {} and {}",
          real_part.dtype(), imaginary_part.dtype());
  return make_complex(real_part, imaginary_part);
}
LOWER_AS("complex", from_parts, Strides::kElementwise);

Value polar(Value radius, Value angle) {
  from_parts(radius, angle);
  return make_complex(radius * cos(angle), radius * sin(angle));
}
LOWER(polar, Strides::kElementwise);
LOWER_AS("_conj_physical", conj, kPointwiseExactly);
LOWER_AS("conj_physical", conj, kPointwiseExactly);

}  // namespace
}  // namespace lazuli::lower
