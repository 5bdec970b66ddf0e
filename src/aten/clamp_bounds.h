// The bounds of `clamp` on integers, which reach a program in the tensor's own dtype.
#pragma once

#include "aten/operator.h"

namespace lazuli::aten {

// Moves a number that lies beyond the dtype's range to the end of it, and refuses one that every element
// would then become.
void fit_clamp_bounds(const Operator& op, Arguments arguments);

}  // namespace lazuli::aten
