// Shares a device's memory with tensors on the CPU or on CUDA, and so through DLPack with any library.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

namespace lazuli::aten {

// A tensor over the memory of this one's present value. None if PyTorch has no device for that memory.
std::optional<at::Tensor> lend(const at::Tensor& tensor);

// A tensor on the current device over the other's memory, which `owner` keeps alive. None if the device
// cannot use it as it lies.
std::optional<at::Tensor> borrow_from(const at::Tensor& other, const std::shared_ptr<const void>& owner);

}  // namespace lazuli::aten
