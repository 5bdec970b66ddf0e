#include "hlo/elementwise.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "hlo/channels_last.h"
#include "hlo/exactness.h"
#include "hlo/float8.h"
#include "hlo/partitioning.h"
#include "hlo/scalars.h"
#include "hlo/shape.h"

namespace lazuli::hlo {
namespace {

// The sum of two 16-bit floats rounds alike with and without float32 in between. But XLA adds matmuls'
// partial results before it reduces them over the devices, and would then send float32.
Value as_narrow_sum(Value x, DType dtype) {
  const Node& sum = x.node();
  if (sum.op != "stablehlo.add" || byte_width(dtype) != 2 || x.dtype() != widened(dtype) || !is_partitioned())
    return {};
  const auto was_narrow = [&](Value term) {
    return term.node().op == "stablehlo.convert" && term.node().operands[0].dtype() == dtype;
  };
  if (!std::ranges::all_of(sum.operands, was_narrow)) return {};
  return convert(sum.operands[0], dtype) + convert(sum.operands[1], dtype);
}

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Operands {
  Value x;
  Value y;
  bool weak;
};

DType shared_dtype(std::string_view op, Value x, Value y) {
  if (x.weak() && y.weak()) return std::max(x.dtype(), y.dtype());
  if (x.weak()) return y.dtype();
  require(y.weak() || x.dtype() == y.dtype(), "{} needs operands of one dtype, but got {} and {}", op,
          x.dtype(), y.dtype());
  return x.dtype();
}

Operands align(std::string_view op, Value x, Value y) {
  const DType dtype = shared_dtype(op, x, y);
  const Dims dims = broadcast_shapes(x.dims(), y.dims());
  return {broadcast_to(convert(x, dtype), dims), broadcast_to(convert(y, dtype), dims), x.weak() && y.weak()};
}

Value compare(std::string_view direction, Value first, Value second) {
  const auto [x, y, weak] = align("compare", first, second);
  require(!is_complex(x.dtype()) || direction == "EQ" || direction == "NE", ErrorKind::kNotImplemented,
          "complex numbers have no order");
  return emit_elementwise(
      "stablehlo.compare", {x, y}, DType::kBool,
      // Unless it is told, the compiler folds a comparison of constants as if they had no sign.
      fmt::format("comparison_direction = #stablehlo<comparison_direction {}>{}", direction,
                  is_signed(x.dtype()) ? ", compare_type = #stablehlo<comparison_type SIGNED>" : ""));
}

Value allow(bool allowed, std::string_view op, Value x) {
  require(allowed, ErrorKind::kNotImplemented, "{} is not implemented for {}", op.substr(op.find('.') + 1),
          x.dtype());
  return x;
}

Value inexact_unary(std::string_view op, Value x) { return unary(op, allow(is_inexact(x.dtype()), op, x)); }
Value float_unary(std::string_view op, Value x) { return unary(op, allow(is_float(x.dtype()), op, x)); }

Value binary_if(bool (*allowed)(DType), std::string_view op, Value x, Value y) {
  const Value result = binary(op, x, y);
  return allow(allowed(result.dtype()), op, result);
}

bool is_number(DType dtype) { return dtype != DType::kBool; }
bool is_exact(DType dtype) { return !is_inexact(dtype); }
bool is_ordered(DType dtype) { return !is_complex(dtype); }

bool is_unit_factor(Value factor, Value other) { return factor.weak() && !other.weak() && factor.is(1); }

// That of a constant power of two, and otherwise nothing.
Value exact_reciprocal(Value x) {
  constexpr int kLargestExponent = 100;
  // In a sketch it may be a size, which is no power of two the next time.
  if (!x.node().constant || Builder::current().is_sketch) return {};
  const double number = to_double(*x.node().constant);
  int exponent = 0;
  const bool is_exact =
      std::abs(std::frexp(number, &exponent)) == 0.5 && std::abs(exponent) < kLargestExponent;
  return is_exact ? Value(1 / number) : Value();
}

}  // namespace

Value convert(Value x, DType dtype) {
  if (x.dtype() == dtype) return x.weakened(false);
  if (const auto& known = x.node().constant; known && x.weak()) return constant(*known, dtype);
  if (const Value from_host = convert_scalar(x, dtype); from_host.defined()) return from_host;
  if (dtype == DType::kBool) return x.weakened(false) != 0;
  if (x.node().op == "stablehlo.convert" && x.dtype() == widened(dtype) &&
      x.node().operands[0].dtype() == dtype)
    return x.node().operands[0].weakened(false);
  if (const Value sum = as_narrow_sum(x, dtype); sum.defined()) return sum;
  if (is_complex(x.dtype()) && !is_complex(dtype)) return convert(real(x), dtype);
  if (is_complex(dtype) && !is_complex(x.dtype())) {
    return make_complex(convert(x, real_dtype(dtype)), constant(int64_t{0}, real_dtype(dtype)));
  }
  if (const Value own = convert_float8(x, dtype); own.defined()) return own;
  // XLA saturates, where PyTorch wraps a float that is out of a small integer's range.
  if (is_float(x.dtype()) && is_integer(dtype) && byte_width(dtype) < 4) x = convert(x, DType::kInt64);
  return emit_elementwise("stablehlo.convert", {x}, dtype);
}

Value widen(Value x) { return convert(x, widened(x.dtype())); }

Value bitcast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  const int64_t from = byte_width(x.dtype()), to = byte_width(dtype);
  Dims dims = x.dims();
  if (from > to) dims.push_back(from / to);
  if (from < to) {
    require(x.size(-1) == to / from, "cannot read {} of shape {} as {}", x.dtype(), dims, dtype);
    dims.pop_back();
  }
  return emit("stablehlo.bitcast_convert", {x}, {dtype, std::move(dims)});
}

Value unary(std::string_view op, Value x) {
  return emit_elementwise(op, kept_as_written(op, {x}), x.dtype()).weakened(x.weak());
}

Value binary(std::string_view op, Value x, Value y) {
  const Operands aligned = align(op, x, y);
  return emit_elementwise(op, kept_as_written(op, {aligned.x, aligned.y}), aligned.x.dtype())
      .weakened(aligned.weak);
}

Value operator-(Value x) { return unary("stablehlo.negate", allow(is_number(x.dtype()), "negation", x)); }
Value operator+(Value x, Value y) { return binary("stablehlo.add", x, y); }

Value operator-(Value x, Value y) {
  const Value exact = subtract_scalars(x, y);
  return exact.defined() ? exact : binary_if(is_number, "stablehlo.subtract", x, y);
}

Value operator*(Value x, Value y) {
  if (is_unit_factor(x, y)) return y;
  if (is_unit_factor(y, x)) return x;
  return binary("stablehlo.multiply", x, y);
}

Value operator/(Value x, Value y) {
  const bool is_wide_float = !x.weak() && (x.dtype() == DType::kFloat32 || x.dtype() == DType::kFloat64);
  const Value reciprocal = is_wide_float && y.weak() ? exact_reciprocal(y) : Value();
  return reciprocal.defined() ? x * reciprocal : binary_if(is_number, "stablehlo.divide", x, y);
}

Value operator%(Value x, Value y) {
  return binary_if([](DType dtype) { return is_number(dtype) && is_ordered(dtype); }, "stablehlo.remainder",
                   x, y);
}

Value operator~(Value x) { return unary("stablehlo.not", allow(is_exact(x.dtype()), "bitwise not", x)); }
Value operator&(Value x, Value y) { return binary_if(is_exact, "stablehlo.and", x, y); }
Value operator|(Value x, Value y) { return binary_if(is_exact, "stablehlo.or", x, y); }
Value operator^(Value x, Value y) { return binary_if(is_exact, "stablehlo.xor", x, y); }
Value operator<<(Value x, Value y) { return binary_if(is_integer, "stablehlo.shift_left", x, y); }

Value operator>>(Value x, Value y) {
  const bool keeps_sign = is_signed(shared_dtype("shift", x, y));
  return binary_if(is_integer,
                   keeps_sign ? "stablehlo.shift_right_arithmetic" : "stablehlo.shift_right_logical", x, y);
}

Value operator==(Value x, Value y) { return compare("EQ", x, y); }
Value operator!=(Value x, Value y) { return compare("NE", x, y); }
Value operator<(Value x, Value y) { return compare("LT", x, y); }
Value operator<=(Value x, Value y) { return compare("LE", x, y); }
Value operator>(Value x, Value y) { return compare("GT", x, y); }
Value operator>=(Value x, Value y) { return compare("GE", x, y); }

Value select(Value condition, Value if_true, Value if_false) {
  require(condition.dtype() == DType::kBool, "expected a boolean condition, but got {}", condition.dtype());
  const DType dtype = shared_dtype("select", if_true, if_false);
  const Dims dims = broadcast_shapes(condition.dims(), broadcast_shapes(if_true.dims(), if_false.dims()));
  return emit_elementwise("stablehlo.select",
                          {broadcast_to(condition, dims), broadcast_to(convert(if_true, dtype), dims),
                           broadcast_to(convert(if_false, dtype), dims)},
                          dtype)
      .weakened(if_true.weak() && if_false.weak());
}

Value maximum(Value x, Value y) { return binary_if(is_ordered, "stablehlo.maximum", x, y); }
Value minimum(Value x, Value y) { return binary_if(is_ordered, "stablehlo.minimum", x, y); }
Value clamp(Value x, Value low, Value high) { return minimum(maximum(x, low), high); }
Value power(Value x, Value y) { return binary_if(is_number, "stablehlo.power", x, y); }
Value atan2(Value y, Value x) { return binary_if(is_float, "stablehlo.atan2", y, x); }

Value abs(Value x) {
  if (is_unsigned(allow(is_number(x.dtype()), "abs", x).dtype())) return x;
  return emit_elementwise("stablehlo.abs", {x}, real_dtype(x.dtype())).weakened(x.weak());
}

Value sign(Value x) {
  if (is_signed(x.dtype()) || is_inexact(x.dtype())) return unary("stablehlo.sign", x);
  return convert(x != 0, x.dtype());
}

Value floor(Value x) { return float_unary("stablehlo.floor", x); }
Value ceil(Value x) { return float_unary("stablehlo.ceil", x); }
Value round_to_even(Value x) { return float_unary("stablehlo.round_nearest_even", x); }
Value sqrt(Value x) { return inexact_unary("stablehlo.sqrt", x); }
Value rsqrt(Value x) { return inexact_unary("stablehlo.rsqrt", x); }
Value exp(Value x) { return inexact_unary("stablehlo.exponential", x); }
Value expm1(Value x) { return inexact_unary("stablehlo.exponential_minus_one", x); }
Value log(Value x) { return inexact_unary("stablehlo.log", x); }
Value log1p(Value x) { return inexact_unary("stablehlo.log_plus_one", x); }
Value logistic(Value x) { return inexact_unary("stablehlo.logistic", x); }
Value sin(Value x) { return inexact_unary("stablehlo.sine", x); }
Value cos(Value x) { return inexact_unary("stablehlo.cosine", x); }
Value tan(Value x) { return inexact_unary("stablehlo.tan", x); }
Value tanh(Value x) { return inexact_unary("stablehlo.tanh", x); }
Value erf(Value x) { return float_unary("chlo.erf", x); }

Value is_nan(Value x) { return x != x; }  // NOLINT(misc-redundant-expression)

Value is_finite(Value x) {
  if (is_complex(x.dtype())) return is_finite(real(x)) & is_finite(imag(x));
  if (!is_float(x.dtype())) return full(1, {DType::kBool, x.dims()});
  return emit_elementwise("stablehlo.is_finite", {x}, DType::kBool);
}

Value real(Value x) {
  if (!is_complex(x.dtype())) return x;
  return emit_elementwise("stablehlo.real", {x}, real_dtype(x.dtype())).weakened(x.weak());
}

Value imag(Value x) {
  if (!is_complex(x.dtype())) return full(0, x.type());
  return emit_elementwise("stablehlo.imag", {x}, real_dtype(x.dtype())).weakened(x.weak());
}

Value conj(Value x) { return is_complex(x.dtype()) ? make_complex(real(x), -imag(x)) : x; }

Value make_complex(Value real_part, Value imaginary_part) {
  const auto [x, y, weak] = align("complex", real_part, imaginary_part);
  allow(x.dtype() == DType::kFloat32 || x.dtype() == DType::kFloat64, "complex", x);
  const DType dtype = x.dtype() == DType::kFloat32 ? DType::kComplex64 : DType::kComplex128;
  return emit_elementwise("stablehlo.complex", {x, y}, dtype).weakened(weak);
}

Value lowest(DType dtype) {
  if (is_inexact(dtype)) return constant(-kInfinity, dtype);
  return constant(is_signed(dtype) ? int64_t{-1} << (8 * byte_width(dtype) - 1) : int64_t{0}, dtype);
}

Value highest(DType dtype) {
  if (is_inexact(dtype)) return constant(kInfinity, dtype);
  return constant(is_signed(dtype) ? ~(int64_t{-1} << (8 * byte_width(dtype) - 1)) : int64_t{-1}, dtype);
}

}  // namespace lazuli::hlo
