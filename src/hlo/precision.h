// How many bits of their float32 operands matmuls and convolutions must use. Accelerators are faster with
// fewer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "hlo/type.h"

namespace lazuli::hlo {

enum class Precision : uint8_t { kDefault, kHigh, kHighest };

// What the user asked of us, for the programs to come. Without that, each op has PyTorch's setting.
std::optional<Precision> requested_precision();
void request_precision(std::optional<Precision> precision);

// Sets the precision of what this thread builds while it exists, unless an outer scope has set one. Without
// any it is the highest.
class PrecisionScope {
 public:
  explicit PrecisionScope(std::optional<Precision> precision);
  PrecisionScope(const PrecisionScope&) = delete;
  PrecisionScope& operator=(const PrecisionScope&) = delete;
  ~PrecisionScope();

 private:
  std::optional<Precision> outer_;
};

std::optional<Precision> precision_in_scope();

// For operands of this dtype.
std::string precision_attribute(DType dtype, std::string_view dialect = "stablehlo");

}  // namespace lazuli::hlo
