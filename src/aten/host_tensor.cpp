#include "aten/host_tensor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "aten/dtype.h"
#include "tape/narrowing.h"

namespace lazuli::aten {
namespace {

using at::Tensor;

c10::WarningHandler* deaf_handler() {
  struct Deaf final : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  };
  static auto& handler = *new Deaf;
  return &handler;
}

}  // namespace

CpuKernelsOnly::CpuKernelsOnly()
    : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
            c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                c10::python_ks),
      warnings_(deaf_handler()) {}

runtime::Rows HostTensor::rows() const {
  const CpuKernelsOnly plainly;
  const auto dense = std::make_shared<const Tensor>(tensor_.contiguous());
  return {dense, dense->const_data_ptr()};
}

bool HostTensor::owns_memory() const {
  const c10::Storage& storage = tensor_.storage();
  return tensor_.use_count() == 1 && storage.use_count() == 1 && storage.resizable();
}

Tensor borrow(const tape::DatumRef& datum, runtime::Rows rows, const hlo::Type& type) {
  void* const bytes = const_cast<void*>(rows.get());  // NOLINT(cppcoreguidelines-pro-type-const-cast)
  // The rows must be let go before the datum.
  auto held = std::pair(datum, std::move(rows));
  return at::from_blob(bytes, type.dims, [held = std::move(held)](void* /*bytes*/) {}, to_torch(type.dtype));
}

Tensor laid_out(const Tensor& whole, const tape::Layout& layout) {
  if (tape::View{layout.type.dtype, whole.sizes(), whole.strides()}.same_as(layout.view())) return whole;
  return Tensor(at::detail::empty_strided_cpu(whole.sizes(), layout.strides, whole.scalar_type()))
      .copy_(whole);
}

Tensor convert_saturating(const Tensor& values, hlo::DType dtype) {
  if (byte_width(dtype) >= values.element_size()) return values.to(to_torch(dtype));
  const double largest = tape::largest_finite(dtype);
  return values.where(values.isinf(), values.clamp(-largest, largest)).to(to_torch(dtype));
}

Tensor seen_through(const Tensor& dense, const tape::View& view) {
  const int64_t width = byte_width(view.dtype), needed = view.end() * width;
  const auto held = static_cast<int64_t>(dense.nbytes());
  c10::Storage storage = dense.storage();
  int64_t start = dense.storage_offset() * dense.element_size();
  if (needed > held || start % width != 0) {
    storage = Tensor(at::detail::empty_cpu({std::max(needed, held)}, c10::kByte)).zero_().storage();
    if (held != 0) std::memcpy(storage.mutable_data(), dense.const_data_ptr(), held);
    start = 0;
  }
  auto seen =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                               c10::scalarTypeToTypeMeta(to_torch(view.dtype)));
  seen.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes, view.strides, start / width + view.offset);
  seen._set_conj(view.conjugate);
  seen._set_neg(view.negative);
  return seen;
}

}  // namespace lazuli::aten
