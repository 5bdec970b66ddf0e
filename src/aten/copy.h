// Copies to, from and within the device.
#pragma once

#include <ATen/core/Tensor.h>

namespace lazuli::aten {

// `torch.load` uploads a storage as bytes, and only then sets a tensor to it. This gives the value that
// tensor's type, so that a step after loading runs the program that it ran before saving.
void adopt_uploaded_bytes(const at::Tensor& tensor);

}  // namespace lazuli::aten
