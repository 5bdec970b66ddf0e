// Vectors of constants that a lowering works out while it builds.
#pragma once

#include <span>

#include "hlo/builder.h"

namespace lazuli::hlo {

// As int64 and float64.
Value table(std::span<const int64_t> values);
Value table(std::span<const double> values);

}  // namespace lazuli::hlo
