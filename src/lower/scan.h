#pragma once

#include "lower/common.h"

namespace lazuli::lower {

// Inclusive, and in x's dtype.
Value running_sum(Value x, int64_t dim);

}  // namespace lazuli::lower
