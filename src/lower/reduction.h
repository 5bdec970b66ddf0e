// PyTorch's `dim`, `keepdim` and `dtype` arguments.
#pragma once

#include <optional>

#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "lower/common.h"

namespace lazuli::lower {

struct Reduction {
  // An empty `dim` means all.
  Reduction(Value x, const Dims& dim, bool keepdim);

  Value finish(Value reduced, DType dtype) const { return reshape(convert(reduced, dtype), dims); }

  Dims axes;
  Dims dims;      // Of the result.
  int64_t count;  // Of the elements that go into each of the result's.
};

// In the dtype that a sum or product has: the one asked for, or else int64 for integers and bools.
Value accumulated(Value x, std::optional<DType> dtype);

}  // namespace lazuli::lower
