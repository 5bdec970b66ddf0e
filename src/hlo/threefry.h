// The bits of `rng_bit_generator`, as a function of each element's position. The partitioner cannot split
// that operation, so every device would draw the whole array.
#pragma once

#include "hlo/builder.h"

namespace lazuli::hlo {

// For words of 32 or 64 bits.
Value threefry_by_element(Value key, const Type& type);

// The words at these positions, which are uint32 or uint64, of an array in row-major order.
Value threefry_at(Value key, Value position, DType dtype);

}  // namespace lazuli::hlo
