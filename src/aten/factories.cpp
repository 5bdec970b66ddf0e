// Kernels that make tensors or change their metadata. Views are PyTorch's own code, and record nothing.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <utility>

#include "aten/copy.h"
#include "aten/device.h"
#include "aten/errors.h"
#include "aten/own_operators.h"
#include "aten/sharding.h"
#include "aten/tensor.h"
#include "aten/torch_versions.h"
#include "tape/narrowing.h"

namespace lazuli::aten {
namespace {

using at::Tensor;
using c10::IntArrayRef;
using std::optional;

int64_t storage_bytes(IntArrayRef sizes, IntArrayRef strides, c10::ScalarType dtype, int64_t offset = 0) {
  return static_cast<int64_t>(
      at::detail::computeStorageNbytes(sizes, strides, byte_width(to_hlo(dtype)), offset));
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> dtype,
                     optional<c10::Layout> /*layout*/, optional<c10::Device> device,
                     optional<bool> pin_memory) {
  require(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  at::detail::check_size_nonnegative(sizes);
  const c10::ScalarType type = c10::dtype_or_default(dtype);
  return Tensor(make_tensor(make_storage(device_for(device), storage_bytes(sizes, strides, type)), type,
                            sizes, strides));
}

Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout> layout,
             optional<c10::Device> device, optional<bool> pin_memory, optional<c10::MemoryFormat> format) {
  tape::read_narrowing_settings();
  Tensor tensor = empty_strided(sizes, c10::contiguous_strides(sizes), dtype, layout, device, pin_memory);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

// PyTorch's own version gives up the order of the strides of an xla tensor that has gaps.
Tensor empty_with_strides_like(const Tensor& self, optional<c10::ScalarType> dtype,
                               optional<c10::Layout> layout, optional<c10::Device> device,
                               optional<bool> pin_memory, optional<c10::MemoryFormat> format) {
  if (self.is_non_overlapping_and_dense() || layout.value_or(c10::kStrided) != c10::kStrided ||
      format.value_or(c10::MemoryFormat::Preserve) != c10::MemoryFormat::Preserve) {
    return at::native::empty_like(self, dtype, layout, device, pin_memory, format);
  }
  const Tensor dense(at::detail::empty_strided_meta(
      self.sizes(), at::infer_dense_strides(self.sizes(), self.strides()), self.scalar_type()));
  return at::native::empty_like(dense, dtype, layout, device.value_or(self.device()), pin_memory, format);
}

Tensor empty_like(const Tensor& self, optional<c10::ScalarType> dtype, optional<c10::Layout> layout,
                  optional<c10::Device> device, optional<bool> pin_memory,
                  optional<c10::MemoryFormat> format) {
  Tensor result = empty_with_strides_like(self, dtype, layout, device, pin_memory, format);
  pass_on_sharding(self, result);
  return result;
}

// Forward-mode gradients start as these. Ordinary zeros cost no more here.
Tensor zero_tensor(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout> layout,
                   optional<c10::Device> device, optional<bool> pin_memory) {
  return empty(sizes, dtype, layout, device, pin_memory, std::nullopt);
}

// Grows the storage first, so that a failure leaves the tensor as it was.
void set_geometry(const Tensor& self, IntArrayRef sizes, IntArrayRef strides, int64_t offset) {
  at::detail::check_size_nonnegative(sizes);
  const int64_t needed = storage_bytes(sizes, strides, self.scalar_type(), offset);
  if (std::cmp_greater(needed, self.storage().nbytes())) resize_storage(self.storage(), needed);
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
}

const Tensor& resize(const Tensor& self, IntArrayRef sizes, optional<c10::MemoryFormat> format) {
  require(format != c10::MemoryFormat::Preserve, "Unsupported memory format Preserve");
  const c10::DimVector strides =
      self.sizes() == sizes ? c10::DimVector(self.strides()) : c10::contiguous_strides(sizes);
  set_geometry(self, c10::DimVector(sizes), strides, self.storage_offset());
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the schema asks for it.
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  const c10::DimVector given =
      strides.data() == nullptr ? c10::contiguous_strides(sizes) : c10::DimVector(strides);
  set_geometry(self, c10::DimVector(sizes), given, offset);
  adopt_uploaded_bytes(self);
  return self;
}

Tensor& set_empty(Tensor& self) {
  return set_storage(self, make_storage(cell_of(self).device(), 0), 0, {0}, {1});
}

int64_t arange_length(const c10::Scalar& start, const c10::Scalar& end, const c10::Scalar& step,
                      c10::ScalarType dtype) {
  if (dtype == c10::kLong) return at::native::compute_arange_size<int64_t>(start, end, step);
  if (dtype == c10::kComplexDouble)
    return at::native::compute_arange_size<c10::complex<double>>(start, end, step);
  return at::native::compute_arange_size<double>(start, end, step);
}

// The ends are scalars of the program and only the length is in its key, so a moving range does not
// recompile.
Tensor& arange_out(const c10::Scalar& start, const c10::Scalar& end, const c10::Scalar& step, Tensor& out) {
  static const OwnOperator arange("lazuli::arange_");
  const hlo::DType dtype = to_hlo(out.scalar_type());
  require(is_float(dtype) || is_integer(dtype) || (kArangeMakesComplex && is_complex(dtype)),
          ErrorKind::kNotImplemented, "arange is not implemented for {}", dtype);
  const int64_t length = arange_length(start, end, step, out.scalar_type());
  if (out.numel() != length) at::native::resize_output(out, {length});
  if (is_complex(dtype)) {
    const auto part = [&](double first, double stride) {
      Tensor numbers = out.new_empty(out.sizes(), c10::toRealValueType(out.scalar_type()));
      arange(numbers, c10::Scalar(first), c10::Scalar(stride));
      return numbers;
    };
    const c10::complex<double> first = start.toComplexDouble(), stride = step.toComplexDouble();
    return at::complex_out(out, part(first.real(), stride.real()), part(first.imag(), stride.imag()));
  }
  // This raises unless the imaginary part is 0.
  const auto real = [](const c10::Scalar& x) { return x.isComplex() ? c10::Scalar(x.toDouble()) : x; };
  arange(out, real(start), real(step));
  return out;
}

// For replays.
Tensor& arange_on_cpu(Tensor& self, const c10::Scalar& start, const c10::Scalar& step) {
  Tensor wide(at::detail::empty_cpu(self.sizes(), self.is_floating_point() ? c10::kDouble : c10::kLong));
  const auto count_up = [&]<typename Number>(Number first, Number stride) {
    auto* const elements = wide.mutable_data_ptr<Number>();
    for (int64_t i = 0; i < wide.numel(); ++i) elements[i] = first + static_cast<Number>(i) * stride;
  };
  const bool is_whole = !self.is_floating_point();
  TORCH_CHECK(!is_whole || (start.isIntegral(true) && step.isIntegral(true)), "arange: expected integers");
  is_whole ? count_up(start.toLong(), step.toLong()) : count_up(start.toDouble(), step.toDouble());
  return self.copy_(wide);
}

Tensor& randperm_out(int64_t n, optional<at::Generator> generator, Tensor& out) {
  static const OwnOperator randperm("lazuli::randperm_");
  require(n >= 0, "randperm: n must be non-negative, got {}", n);
  at::native::check_supported_max_int_with_precision(n, out);
  out.resize_({n});
  randperm(out, std::move(generator));
  return out;
}

// `Module.to` keeps its Parameter objects, and with them tied weights and existing optimizers, only if this
// holds.
bool has_compatible_shallow_copy_type(const Tensor& self, const Tensor& from) {
  const auto is_plain = [](const Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) && tensor.layout() == c10::kStrided &&
           (tensor.is_xla() || tensor.is_cpu() || tensor.is_cuda());
  };
  return self.key_set() == from.key_set() || (is_plain(self) && is_plain(from));
}

TORCH_LIBRARY_FRAGMENT(lazuli, library) {
  library.def("arange_(Tensor(a!) self, Scalar start, Scalar step) -> Tensor(a!)");
  library.def("randperm_(Tensor(a!) self, Generator? generator) -> Tensor(a!)");
}

TORCH_LIBRARY_IMPL(lazuli, CPU, library) { library.impl("arange_", TORCH_FN(arange_on_cpu)); }

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("empty.memory_format", TORCH_FN(Kernel<empty>::call));
  library.impl("empty_strided", TORCH_FN(Kernel<empty_strided>::call));
  library.impl("empty_like", TORCH_FN(Kernel<empty_like>::call));
  library.impl("_efficientzerotensor", TORCH_FN(Kernel<zero_tensor>::call));
  library.impl("arange.start_out", TORCH_FN(Kernel<arange_out>::call));
  library.impl("randperm.generator_out", TORCH_FN(Kernel<randperm_out>::call));

  library.impl("resize_", TORCH_FN(Kernel<resize>::call));
  library.impl("set_", TORCH_FN(Kernel<set_empty>::call));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(Kernel<set_storage>::call));
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  library.impl("is_set_to", TORCH_FN(at::native::is_set_to));

  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(at::native::view));
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library.impl("unfold", TORCH_FN(at::native::unfold));
  library.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  library.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

}  // namespace
}  // namespace lazuli::aten
