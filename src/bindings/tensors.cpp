// Tensors, storages and generators.
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <vector>

#include "aten/generator.h"
#include "aten/precision.h"
#include "aten/tensor.h"
#include "aten/values.h"
#include "bindings/topics.h"
#include "tape/barrier.h"

namespace lazuli::bindings {
namespace {

void optimization_barrier(const std::vector<at::Tensor>& tensors) {
  std::map<runtime::Device*, std::vector<tape::Cell*>> by_device;
  for (const at::Tensor& tensor : tensors) {
    runtime::DeviceCell& cell = aten::cell_of(tensor);
    by_device[&cell.device()].push_back(&cell);
  }
  for (const auto& [device, cells] : by_device) {
    runtime::Device::Recording recording(*device);
    tape::record_barrier(recording, cells);
  }
}

// Afterwards the tensors that were not written have their old values again, so that they do not become
// outputs of the program, to be lost if it fails.
py::object call_behind_barrier(const std::vector<at::Tensor>& tensors, const py::function& function) {
  std::vector<tape::Cell::Contents> before, behind;
  std::ranges::transform(tensors, std::back_inserter(before), aten::contents_of);
  optimization_barrier(tensors);
  std::ranges::transform(tensors, std::back_inserter(behind), aten::contents_of);
  const auto restore = c10::make_scope_exit([&] {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (!aten::has_cell(tensors[i])) continue;
      runtime::DeviceCell& cell = aten::cell_of(tensors[i]);
      runtime::Device::Recording recording(cell.device());
      if (cell.contents(recording).datum == behind[i].datum) cell.replace(recording, before[i]);
    }
  });
  return function();
}

// The mark goes on the storage's value. Of a view, only a dimension that spans one of that value's is marked.
void mark_varying(const at::Tensor& tensor, int64_t dim, std::vector<int64_t> sizes, int64_t largest) {
  runtime::DeviceCell& cell = aten::cell_of(tensor);
  runtime::Device::Recording recording(cell.device());
  const tape::Cell::Contents& contents = cell.contents(recording);
  for (int64_t axis = 0; contents.datum && axis < contents.layout->type.rank(); ++axis) {
    if (contents.layout->type.dims[axis] != tensor.size(dim) ||
        contents.layout->strides[axis] != tensor.stride(dim))
      continue;
    std::erase_if(contents.datum->buckets, [&](const tape::Buckets& old) { return old.axis == axis; });
    contents.datum->buckets.push_back({axis, std::move(sizes), largest});
    return;
  }
}

bool is_varying(const at::Tensor& tensor) {
  runtime::DeviceCell& cell = aten::cell_of(tensor);
  runtime::Device::Recording recording(cell.device());
  const tape::DatumRef& datum = cell.contents(recording).datum;
  return datum && (datum->padding || !datum->buckets.empty());
}

int exchange_thread_device(c10::DeviceIndex index) {
  return c10::impl::getDeviceGuardImpl(c10::kXLA)->exchangeDevice({c10::kXLA, index}).index();
}

}  // namespace

void bind_tensors(py::module_& module) {
  module.def("default_generator", [](c10::DeviceIndex index) { return aten::default_generator(index); });
  module.def("seed_default_generators", aten::seed_default_generators);
  module.def("generator_state", aten::state_of);
  module.def("exchange_thread_device", exchange_thread_device);
  module.def("optimization_barrier", optimization_barrier);
  module.def("call_behind_barrier", call_behind_barrier);
  module.def("mark_varying", mark_varying);
  module.def("is_varying", is_varying);
  module.def("are_plain_float32", [](const std::vector<py::list>& lists) {
    const auto is_plain = [](py::handle each) {
      return THPVariable_CheckExact(each.ptr()) && aten::has_cell(THPVariable_Unpack(each.ptr())) &&
             THPVariable_Unpack(each.ptr()).scalar_type() == c10::kFloat;
    };
    return std::ranges::all_of(
        lists, [&](const py::list& list) { return std::all_of(list.begin(), list.end(), is_plain); });
  });
  module.def("has_cell", [](const at::Tensor& tensor) { return aten::has_cell(tensor); });
  module.def("resize_storage", [](py::handle storage, int64_t bytes) {
    aten::resize_storage(torch::createStorage(storage.ptr()), bytes);
  });
  module.def("matmul_precision",
             [] { return static_cast<int>(hlo::requested_precision().value_or(aten::torch_precision())); });
  module.def("set_matmul_precision", [](std::optional<int> level) {
    hlo::request_precision(level ? std::optional(static_cast<hlo::Precision>(*level)) : std::nullopt);
  });
  // Libraries use this in place of a storage's address, to find shared weights.
  module.def("_xla_get_tensor_id", [](const at::Tensor& tensor) { return aten::cell_of(tensor).address(); });
}

}  // namespace lazuli::bindings
