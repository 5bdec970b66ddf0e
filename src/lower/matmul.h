#pragma once

#include "lower/common.h"

namespace lazuli::lower {

// Contracts the last axis of x with the first axis of y after the batch. A bias is for each column.
Value multiply(Value x, Value y, int64_t x_rank, int64_t y_rank, Value bias = {});

// Of matrices, or stacks of them, with a float32 result. Narrow floats go in as they are where the target
// takes them, and 8-bit ones otherwise as bfloat16, which holds them all.
Value multiply_to_float32(Value x, Value y);

}  // namespace lazuli::lower
