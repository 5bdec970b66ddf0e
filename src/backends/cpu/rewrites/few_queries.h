// Attention of a few queries, on keys and values as they are stored.
#pragma once

#include "backends/cpu/rewrites/kernel_calls.h"
#include "hlo/rewrites.h"

namespace lazuli::cpu {

// Empty if the kernel does not suit them.
hlo::Values attention_of_few_queries(KernelCalls& kernels, const hlo::AttentionOperands& attention);

}  // namespace lazuli::cpu
