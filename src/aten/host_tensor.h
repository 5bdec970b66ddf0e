// Values in host memory, as CPU tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "runtime/transfer.h"
#include "tape/datum.h"
#include "tape/view.h"

namespace lazuli::aten {

// While it exists, this thread's operators go straight to the CPU's kernels: past autograd, autocast and
// every mode, and so never into Python. Their warnings are dropped.
class CpuKernelsOnly {
 public:
  CpuKernelsOnly();

 private:
  c10::InferenceMode inference_;
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::WarningUtils::WarningHandlerGuard warnings_;
};

// The tensor has any strides, and may share its memory with those of other values.
class HostTensor final : public tape::HostArray {
 public:
  HostTensor(pjrt::Device& owner, at::Tensor tensor, int64_t counted_bytes)
      : HostArray(owner, counted_bytes), tensor_(std::move(tensor)) {}

  runtime::Rows rows() const override;
  bool owns_memory() const override;
  const at::Tensor& tensor() const { return tensor_; }

 private:
  at::Tensor tensor_;
};

// A tensor to read, over a datum's elements. It keeps them alive, and is not resizable.
at::Tensor borrow(const tape::DatumRef& datum, runtime::Rows rows, const hlo::Type& type);

// The same values with the layout's strides, in place if they lie so.
at::Tensor laid_out(const at::Tensor& whole, const tape::Layout& layout);

// What tape::convert_saturating gives.
at::Tensor convert_saturating(const at::Tensor& values, hlo::DType dtype);

// What the view sees of a storage that starts with this dense tensor, and is zero beyond it.
at::Tensor seen_through(const at::Tensor& dense, const tape::View& view);

}  // namespace lazuli::aten
