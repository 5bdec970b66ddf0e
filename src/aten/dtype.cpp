#include "aten/dtype.h"

#include <array>
#include <optional>

#include "base/error.h"

namespace lazuli::aten {
namespace {

using enum c10::ScalarType;

// In the order of hlo::DType.
constexpr std::array kTorchDTypes{
    Bool,  Byte,          UInt16,       UInt32,          UInt64,          Char,           Short, Int,
    Long,  Float8_e4m3fn, Float8_e5m2,  Float8_e4m3fnuz, Float8_e5m2fnuz, Float8_e8m0fnu, Half,  BFloat16,
    Float, Double,        ComplexFloat, ComplexDouble};

constexpr auto kHloDTypes = [] {
  std::array<std::optional<hlo::DType>, static_cast<size_t>(NumOptions)> dtypes;
  for (size_t i = 0; i < kTorchDTypes.size(); ++i) {
    dtypes.at(static_cast<size_t>(kTorchDTypes.at(i))) = static_cast<hlo::DType>(i);
  }
  return dtypes;
}();

}  // namespace

hlo::DType to_hlo(c10::ScalarType dtype) {
  const std::optional<hlo::DType> known = kHloDTypes[static_cast<size_t>(dtype)];
  if (!known) [[unlikely]] {
    fail(ErrorKind::kNotImplemented, "the xla device does not support the dtype {}", c10::toString(dtype));
  }
  return *known;
}

c10::ScalarType to_torch(hlo::DType dtype) { return kTorchDTypes[static_cast<size_t>(dtype)]; }

}  // namespace lazuli::aten
