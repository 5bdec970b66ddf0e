// A program's arrays as ATen's tensors.
#pragma once

#include <ATen/ops/from_blob.h>

#include "aten/dtype.h"
#include "backends/cpu/array.h"

namespace lazuli::cpu {

inline at::Tensor as_tensor(const Array& array) {
  return at::from_blob(array.data, array.type.dims, aten::to_torch(array.type.dtype));
}

}  // namespace lazuli::cpu
