// PyTorch's dtypes and XLA's.
#pragma once

#include <c10/core/ScalarType.h>

#include "hlo/type.h"

namespace lazuli::aten {

// Refuses the dtypes that XLA lacks.
hlo::DType to_hlo(c10::ScalarType dtype);
c10::ScalarType to_torch(hlo::DType dtype);

}  // namespace lazuli::aten
