#include "hlo/table.h"

#include <cstddef>

#include "hlo/shape.h"

namespace lazuli::hlo {
namespace {

Value from_bytes(std::span<const std::byte> bytes, DType dtype) {
  const Type type{dtype, {std::ssize(bytes) / byte_width(dtype)}};
  if (bytes.empty()) return full(0, type);
  std::string digits;
  for (const std::byte byte : bytes)
    fmt::format_to(std::back_inserter(digits), "{:02X}", static_cast<int>(byte));
  return emit("stablehlo.constant", {}, type,
              fmt::format("value = dense<\"0x{}\"> : {}", digits, mlir_name(type)));
}

}  // namespace

Value table(std::span<const int64_t> values) { return from_bytes(std::as_bytes(values), DType::kInt64); }
Value table(std::span<const double> values) { return from_bytes(std::as_bytes(values), DType::kFloat64); }

}  // namespace lazuli::hlo
