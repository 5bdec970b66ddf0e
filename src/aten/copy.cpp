#include "aten/copy.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include <span>
#include <utility>

#include "aten/device.h"
#include "aten/errors.h"
#include "aten/host_tensor.h"
#include "aten/own_operators.h"
#include "aten/sharding.h"
#include "aten/tensor.h"
#include "aten/values.h"
#include "runtime/runtime.h"
#include "tape/narrowing.h"

namespace lazuli::aten {
namespace {

using at::Tensor;
using std::optional;

// A tensor to read and not to keep. The view is taken on the host, so that reading one compiles nothing.
Tensor host_view(const Tensor& tensor) {
  runtime::DeviceCell& cell = cell_of(tensor);
  const tape::View view = view_of(tensor);
  cell.check_holds(view);
  const tape::Cell::Contents contents = contents_of(tensor);
  if (!contents.datum)
    return Tensor(at::detail::empty_cpu({}, tensor.scalar_type())).zero_().expand(tensor.sizes());

  const hlo::Type stored = contents.stored_type();
  // It may be the device's own memory.
  Tensor whole = borrow(contents.datum, cell.device().download(contents.datum, stored), stored);
  if (contents.narrowed) whole = whole.to(to_torch(contents.layout->type.dtype));
  return view.same_as(contents.layout->view()) ? whole
                                               : seen_through(laid_out(whole, *contents.layout), view);
}

// Converts on the host, so that no more bytes travel than the device keeps, and nothing needs compiling.
void upload(const Tensor& destination, const Tensor& source) {
  tape::read_narrowing_settings();
  runtime::DeviceCell& cell = cell_of(destination);
  const tape::View view = view_of(destination);
  auto narrowed = tape::narrowed(view.dtype);
  if (narrowed && (view.negative || !cell.is_covered_by(view))) narrowed.reset();
  const hlo::Type stored{narrowed.value_or(view.dtype), destination.sizes().vec()};
  Tensor on_host = source.to(c10::kCPU, to_torch(view.dtype)).resolve_conj().resolve_neg();
  if (narrowed) on_host = convert_saturating(on_host, *narrowed);
  const Tensor rows = on_host.expand(destination.sizes()).contiguous();
  auto datum =
      cell.device().upload({static_cast<const std::byte*>(rows.const_data_ptr()), rows.nbytes()}, stored);
  runtime::Device::Recording recording(cell.device());
  if (!narrowed) return cell.write(recording, view, std::move(datum));
  cell.check_writable();
  cell.store(recording,
             {std::move(datum), std::make_shared<const tape::Layout>(tape::Layout::of(view)), narrowed});
}

void copy_within_device(const Tensor& destination, const Tensor& source) {
  static const OwnOperator assign("lazuli::assign_");
  at::assert_no_partial_overlap(destination, source);
  if (source.is_complex() && !destination.is_complex() && destination.scalar_type() != c10::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  if (destination.scalar_type() != source.scalar_type() || destination.sizes() != source.sizes()) {
    return assign(destination, source);
  }
  // Values are immutable, so the two storages can share one.
  runtime::DeviceCell& cell = cell_of(destination);
  cell.device().flush_if_step_ended();
  runtime::Device::Recording recording(cell.device());
  const tape::View to = view_of(destination), from = view_of(source);
  // Whole storages are copied as bytes. Their values keep their own types, which later programs expect.
  if (to.dtype == hlo::DType::kUInt8 && to.same_as(from) && cell.is_covered_by(to) &&
      cell_of(source).is_covered_by(from)) {
    return cell.copy_from(recording, cell_of(source));
  }
  cell.write(recording, to, cell_of(source).read(recording, from));
}

Tensor& copy(Tensor& destination, const Tensor& source, bool /*non_blocking*/) {
  if (destination.is_same(source) || destination.is_meta()) return destination;
  require(!source.is_meta(), ErrorKind::kNotImplemented, "Cannot copy out of meta tensor; no data!");
  require(
      at::infer_size_dimvector(destination.sizes(), source.sizes()) == c10::DimVector(destination.sizes()),
      "output with shape {} doesn't match the broadcast shape {}", destination.sizes().vec(),
      source.sizes().vec());
  if (destination.numel() == 0) return destination;
  at::assert_no_internal_overlap(destination);
  keep_backward_on_this_thread();
  if (!destination.is_xla()) {
    destination.copy_(host_view(source));
  } else if (source.device() == destination.device()) {
    pass_on_mark(source, destination);
    copy_within_device(destination, source);
  } else {
    upload(destination, source.is_xla() ? host_view(source) : source);
  }
  if (destination.is_xla()) cell_of(destination).device().flush_if_due();
  return destination;
}

// PyTorch's own version gives up the source's strides when the destination is an xla device.
Tensor to_copy(const Tensor& self, optional<c10::ScalarType> dtype, optional<c10::Layout> layout,
               optional<c10::Device> device, optional<bool> pin_memory, bool non_blocking,
               optional<c10::MemoryFormat> format) {
  const c10::Device target = device.value_or(self.device());
  if (!target.is_xla() || format.value_or(c10::MemoryFormat::Preserve) != c10::MemoryFormat::Preserve ||
      layout.value_or(c10::kStrided) != c10::kStrided) {
    return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, format);
  }
  const bool only_converts = target == self.device() &&
                             dtype.value_or(self.scalar_type()) != self.scalar_type() && !self.is_complex() &&
                             self.is_contiguous() && self.numel() > 0 && !pin_memory.value_or(false) &&
                             !runtime::Runtime::get().is_spmd();
  // Autocast does this to most operands of most matmuls.
  if (only_converts) {
    static const OwnOperator assign("lazuli::assign_");
    Tensor result(make_tensor(make_storage(cell_of(self).device(), self.numel() * byte_width(to_hlo(*dtype))),
                              *dtype, self.sizes(), self.strides()));
    assign(result, self);
    return result;
  }
  const auto strides = self.is_non_overlapping_and_dense()
                           ? self.strides().vec()
                           : at::infer_dense_strides(self.sizes(), self.strides());
  Tensor result = at::empty_strided(self.sizes(), strides, dtype.value_or(self.scalar_type()), layout, target,
                                    pin_memory);
  return copy(result, self, non_blocking);
}

// Every copy within the device is lazy. PyTorch's own version shares memory by its address.
Tensor lazy_clone(const Tensor& self) { return self.clone(); }

// How PyTorch's CPU fallback writes a mutated argument back.
Tensor copy_from_and_resize(const Tensor& source, const Tensor& destination) {
  return destination.resize_(source.sizes()).copy_(source);
}

c10::Scalar local_scalar_dense(const Tensor& self) {
  require(self.numel() > 0, "a tensor with 0 elements cannot be converted to Scalar");
  return host_view(self).as_strided({}, {}).item();
}

TORCH_LIBRARY_FRAGMENT(lazuli, library) {
  library.def("assign_(Tensor(a!) self, Tensor source) -> Tensor(a!)");
}

// For replays.
TORCH_LIBRARY_IMPL(lazuli, CPU, library) {
  library.impl("assign_", [](Tensor& self, const Tensor& source) -> Tensor& { return self.copy_(source); });
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("copy_", TORCH_FN(Kernel<copy>::call));
  library.impl("_to_copy", TORCH_FN(Kernel<to_copy>::call));
  library.impl("_lazy_clone", TORCH_FN(lazy_clone));
  library.impl("_copy_from_and_resize", TORCH_FN(copy_from_and_resize));
  library.impl("_local_scalar_dense", TORCH_FN(Kernel<local_scalar_dense>::call));
}

}  // namespace

void adopt_uploaded_bytes(const at::Tensor& tensor) {
  runtime::DeviceCell& cell = cell_of(tensor);
  const tape::View view = view_of(tensor);
  if (view.dtype == hlo::DType::kUInt8 || view.numel() == 0 || !cell.is_covered_by(view)) return;
  {
    runtime::Device::Recording recording(cell.device());
    const tape::Cell::Contents& contents = cell.contents(recording);
    if (!contents.datum || contents.layout->type.dtype != hlo::DType::kUInt8) return;
    if ((!contents.datum->buffer && !contents.datum->host) || contents.datum->execution != 0) return;
  }
  upload(tensor, host_view(tensor));
}

}  // namespace lazuli::aten
