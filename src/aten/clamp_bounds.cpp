#include "aten/clamp_bounds.h"

#include <algorithm>

#include "base/error.h"

namespace lazuli::aten {

void fit_clamp_bounds(const Operator& op, Arguments arguments) {
  const c10::ScalarType dtype = arguments[0].toTensor().scalar_type();
  const auto is_float = [](const c10::IValue& argument) { return argument.isDouble(); };
  if (!c10::isIntegralType(dtype, /*includeBool=*/false) || c10::elementSize(dtype) == sizeof(int64_t) ||
      std::ranges::any_of(arguments, is_float)) {
    return;
  }
  const int64_t count = int64_t{1} << (8 * c10::elementSize(dtype));
  const int64_t lowest = c10::isSignedType(dtype) ? -count / 2 : 0, highest = lowest + count - 1;
  for (size_t i = 1; i < arguments.size(); ++i) {
    if (!arguments[i].isInt()) continue;
    const int64_t bound = arguments[i].toInt();
    const std::string& side = op.handle.schema().arguments()[i].name();
    require(side == "min" ? bound <= highest : bound >= lowest, "the {} value {} is outside the range of {}",
            side, bound, c10::toString(dtype));
    arguments[i] = std::clamp(bound, lowest, highest);
  }
}

}  // namespace lazuli::aten
