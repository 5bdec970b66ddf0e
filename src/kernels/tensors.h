// A program's arrays as ATen's tensors.
#pragma once

#include <ATen/ops/from_blob.h>

#include "kernels/array.h"

namespace lazuli::kernels {

inline at::Tensor as_tensor(const Array& array, c10::ScalarType dtype = c10::kFloat) {
  return at::from_blob(array.data, array.type.dims, dtype);
}

}  // namespace lazuli::kernels
