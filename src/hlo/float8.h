// The casts of 8-bit floats in which PyTorch and XLA differ.
#pragma once

#include "hlo/builder.h"

namespace lazuli::hlo {

// Whether what is too large for float8_e4m3fn becomes its largest number, and not NaN. That depends on the
// version of PyTorch.
void set_float8_saturates(bool saturates);

// Undefined if XLA's own conversion serves.
Value convert_float8(Value x, DType dtype);

}  // namespace lazuli::hlo
