#include "tape/narrowing.h"

#include <atomic>
#include <limits>

#include "base/settings.h"
#include "hlo/elementwise.h"

namespace lazuli::tape {
namespace {

using hlo::DType;

struct Mode {
  DType for_float32;
  DType for_float64;
};

constexpr Mode kBFloat16{DType::kBFloat16, DType::kBFloat16};
constexpr Mode kDowncast{DType::kBFloat16, DType::kFloat32};
constexpr Mode kFloat16{DType::kFloat16, DType::kFloat16};

std::atomic<const Mode*> current_mode = nullptr;

const Mode* mode_from_settings() {
  if (settings::flag("XLA_USE_BF16")) return &kBFloat16;
  if (settings::flag("XLA_DOWNCAST_BF16")) return &kDowncast;
  return settings::flag("XLA_USE_F16") ? &kFloat16 : nullptr;
}

}  // namespace

void read_narrowing_settings() { current_mode.store(mode_from_settings(), std::memory_order_relaxed); }

std::optional<DType> narrowed(DType dtype) {
  const Mode* const mode = current_mode.load(std::memory_order_relaxed);
  if (mode != nullptr && dtype == DType::kFloat32) return mode->for_float32;
  if (mode != nullptr && dtype == DType::kFloat64) return mode->for_float64;
  return std::nullopt;
}

double largest_finite(DType dtype) {
  if (dtype == DType::kFloat16) return 0x1.ffcp15;
  return dtype == DType::kBFloat16 ? 0x1.fep127 : std::numeric_limits<float>::max();
}

hlo::Value convert_saturating(hlo::Value x, DType dtype) {
  const bool was_widened = x.node().op == "stablehlo.convert" && x.node().operands[0].dtype() == dtype;
  if (was_widened || byte_width(dtype) >= byte_width(x.dtype())) return convert(x, dtype);
  const double largest = largest_finite(dtype);
  return convert(select(is_finite(x), clamp(x, -largest, largest), x), dtype);
}

}  // namespace lazuli::tape
