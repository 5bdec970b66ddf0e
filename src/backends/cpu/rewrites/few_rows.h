// Matmuls of a few rows, on weights as they are stored.
#pragma once

#include "backends/cpu/rewrites/kernel_calls.h"

namespace lazuli::cpu {

// Undefined if the kernel does not suit them. Conversions of y, and its scales if it is int8, go into the
// kernel.
hlo::Value matmul_of_few_rows(KernelCalls& kernels, hlo::Value x, hlo::Value y, hlo::Value bias);

}  // namespace lazuli::cpu
