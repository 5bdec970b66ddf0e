// Operators without a lowering. One that PyTorch can express through others is decomposed. Any other runs on
// PyTorch's CPU kernel, which cuts the step's program in two, and so is counted and warned about.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace lazuli::aten {

// Returns false, with the stack as it was, if it has no decomposition for the call.
using Decomposer = bool (*)(const c10::OperatorHandle& op, torch::jit::Stack& stack);
void set_decomposer(Decomposer decomposer);

void run_without_lowering(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace lazuli::aten
