// The partitioner cannot split a kernel, so in a partitioned program we do: each device calls it on its own
// part.
#pragma once

#include "hlo/kernel.h"

namespace lazuli::hlo {

// A product is divided along the axis that an operand is split on, and any other kernel along its batch.
Values call_on_parts(Kernel kernel, const Values& operands, const std::vector<Type>& results,
                     const Dims& numbers);

}  // namespace lazuli::hlo
