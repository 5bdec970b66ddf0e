// The gradient that a cross-entropy hands to its softmax.
#pragma once

#include "hlo/builder.h"

namespace lazuli::lower {

// Zeros, but for one of `values` at each of `positions` along the axis. It is a comparison rather than a
// scatter, so that it fuses into the gradient of a softmax.
hlo::Value one_hot(hlo::Value positions, hlo::Value values, const hlo::Dims& dims, int64_t axis);

}  // namespace lazuli::lower
