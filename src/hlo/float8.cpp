#include "hlo/float8.h"

#include <atomic>

#include "hlo/channels_last.h"
#include "hlo/elementwise.h"

namespace lazuli::hlo {
namespace {

std::atomic<bool> float8_saturates = false;

// A float8_e8m0fnu is the exponent field of a float32, whose highest value is NaN.
constexpr int64_t kFractionBits = 23, kHalf = int64_t{1} << (kFractionBits - 1), kNan = 0xFF;

Value from_exponent(Value x) {
  const Value field = convert(bitcast(x, DType::kUInt8), DType::kUInt32), bits = field << kFractionBits;
  return bitcast(select((field == 0) | (field == kNan), bits | kHalf, bits), DType::kFloat32);
}

// PyTorch drops the sign, and rounds a tie up unless the number is subnormal.
Value to_exponent(Value x) {
  const Value bits = bitcast(x, DType::kUInt32) & 0x7FFFFFFF;
  const Value field = minimum(select(bits == kHalf, 0, (bits + kHalf) >> kFractionBits), kNan);
  return bitcast(convert(field, DType::kUInt8), DType::kFloat8E8M0FNU);
}

}  // namespace

void set_float8_saturates(bool saturates) { float8_saturates = saturates; }

Value convert_float8(Value x, DType dtype) {
  constexpr double kLargest = 448;
  if (x.dtype() == DType::kFloat8E8M0FNU) return convert(from_exponent(x), dtype);
  if (dtype == DType::kFloat8E8M0FNU) return to_exponent(convert(x, DType::kFloat32));
  if (dtype != DType::kFloat8E4M3FN || !float8_saturates) return {};
  return emit_elementwise("stablehlo.convert", {clamp(convert(x, DType::kFloat32), -kLargest, kLargest)},
                          dtype);
}

}  // namespace lazuli::hlo
