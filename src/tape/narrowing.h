// XLA_USE_BF16 and its kin, under which cells store floats in fewer bits than their tensors report.
#pragma once

#include <optional>

#include "hlo/builder.h"

namespace lazuli::tape {

// Clients set these variables at any time before they make their tensors, even with the runtime running.
void read_narrowing_settings();

// The dtype in which new values of `dtype` are stored, if it is another.
std::optional<hlo::DType> narrowed(hlo::DType dtype);

// For float16, bfloat16 and float32.
double largest_finite(hlo::DType dtype);

// Converts to or from the dtype in which a value is stored. A finite value stays finite, since the tensor's
// own dtype holds it: masks are made of that dtype's lowest number, and a row of -inf has no softmax.
hlo::Value convert_saturating(hlo::Value x, hlo::DType dtype);

}  // namespace lazuli::tape
