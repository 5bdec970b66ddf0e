// What Python needs to finish undoing a step that could not run.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/tensor.h"
#include "bindings/topics.h"
#include "runtime/device.h"

namespace lazuli::bindings {
namespace {

// Never released, since the interpreter may be gone by then.
py::handle python_listener;

void hear(const runtime::Undone& undone) {
  const py::gil_scoped_acquire gil;
  python_listener(undone.position, undone.addresses);
}

bool is_lost(const at::Tensor& tensor) {
  if (!aten::has_cell(tensor)) return false;
  runtime::DeviceCell& cell = aten::cell_of(tensor);
  runtime::Device::Recording recording(cell.device());
  const tape::DatumRef& datum = cell.contents(recording).datum;
  return datum && datum->loss;
}

}  // namespace

void bind_recovery(py::module_& module) {
  module.def("set_undo_listener", [](py::function listener) {
    python_listener = listener.release();
    runtime::Device::undo_listener = hear;
  });
  module.def("is_lost", is_lost, WithoutGil());
}

}  // namespace lazuli::bindings
