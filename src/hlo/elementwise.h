// Elementwise operations. Operands broadcast as in PyTorch, and must have one dtype unless they are weak.
#pragma once

#include <string_view>

#include "hlo/builder.h"

namespace lazuli::hlo {

// PyTorch's cast: to bool means "is not zero", and from complex takes the real part. The result is not weak.
Value convert(Value x, DType dtype);
Value widen(Value x);

// The same bits. Between widths, the narrower type has one more dimension, at the end.
Value bitcast(Value x, DType dtype);

// Any StableHLO or CHLO operation whose result has its operands' type.
Value unary(std::string_view op, Value x);
Value binary(std::string_view op, Value x, Value y);

Value operator-(Value x);
Value operator+(Value x, Value y);
Value operator-(Value x, Value y);
Value operator*(Value x, Value y);
Value operator/(Value x, Value y);  // Integers round toward zero.
Value operator%(Value x, Value y);  // Has the sign of x.
Value operator~(Value x);
Value operator&(Value x, Value y);
Value operator|(Value x, Value y);
Value operator^(Value x, Value y);
Value operator<<(Value x, Value y);
Value operator>>(Value x, Value y);  // Keeps the sign of a signed type.

Value operator==(Value x, Value y);
Value operator!=(Value x, Value y);
Value operator<(Value x, Value y);
Value operator<=(Value x, Value y);
Value operator>(Value x, Value y);
Value operator>=(Value x, Value y);

Value select(Value condition, Value if_true, Value if_false);

// These three pass NaN on.
Value maximum(Value x, Value y);
Value minimum(Value x, Value y);
Value clamp(Value x, Value low, Value high);

Value power(Value x, Value y);
Value atan2(Value y, Value x);

Value abs(Value x);
Value sign(Value x);
Value floor(Value x);
Value ceil(Value x);
Value round_to_even(Value x);
Value sqrt(Value x);
Value rsqrt(Value x);
Value exp(Value x);
Value expm1(Value x);
Value log(Value x);
Value log1p(Value x);
Value logistic(Value x);
Value sin(Value x);
Value cos(Value x);
Value tan(Value x);
Value tanh(Value x);
Value erf(Value x);

Value is_nan(Value x);
Value is_finite(Value x);

// These three take real numbers too.
Value real(Value x);
Value imag(Value x);
Value conj(Value x);
Value make_complex(Value real_part, Value imaginary_part);

// The ends of a dtype's order, which for floats are the infinities.
Value lowest(DType dtype);
Value highest(DType dtype);

}  // namespace lazuli::hlo
