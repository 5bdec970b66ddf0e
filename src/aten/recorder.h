// The one kernel behind every lowered operator. It puts a record on the tape and makes the results' tensors.
#pragma once

#include "aten/operator.h"

namespace lazuli::aten {

// Replaces the call's arguments on the stack with its results.
void record(const Operator& op, torch::jit::Stack& stack);

}  // namespace lazuli::aten
