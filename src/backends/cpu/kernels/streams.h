// What the kernels on streaming/loops.h share.
#pragma once

#include <cstdint>

#include "backends/cpu/array.h"
#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/streaming/loops.h"

namespace lazuli::cpu {

// They multiply pairs of bfloat16 if the operands allow it and the processor gains by it.
const streaming::Loops& streaming_loops(bool may_pair = false);

// From element `first` on.
streaming::Numbers numbers_of(const Array& array, int64_t first = 0);

// The floats that the loops need for packed rows, and between rows of sums.
int64_t packed_size(int64_t rows, int64_t depth);
int64_t sums_stride(int64_t columns);

}  // namespace lazuli::cpu
