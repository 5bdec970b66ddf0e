// Placeholders, traced functions, and looking at pending work.
#include "aten/tracing.h"

#include <torch/csrc/utils/pybind.h>

#include "aten/captured_step.h"
#include "aten/inspection.h"
#include "aten/tensor.h"
#include "backends/selection.h"
#include "bindings/topics.h"
#include "tape/trace.h"

namespace lazuli::bindings {
namespace {

using aten::Tensors;

bool is_placeholder(const at::Tensor& tensor) {
  const tape::DatumRef datum = aten::has_cell(tensor) ? aten::contents_of(tensor).datum : nullptr;
  return datum && datum->is_placeholder;
}

bool is_pending(const at::Tensor& tensor) {
  runtime::Device::Recording recording(aten::common_device({tensor}));
  const tape::DatumRef& datum = aten::cell_of(tensor).contents(recording).datum;
  return datum && datum->pending();
}

std::vector<uint64_t> handles_of(const Tensors& tensors) {
  std::vector<uint64_t> handles;
  for (const at::Tensor& tensor : tensors) {
    const tape::DatumRef datum = aten::contents_of(tensor).datum;
    handles.push_back(datum ? reinterpret_cast<uintptr_t>(datum.get()) : aten::cell_of(tensor).address());
  }
  return handles;
}

std::string stablehlo_of(const std::optional<Tensors>& tensors, const std::optional<std::string>& platform) {
  if (!platform) return aten::print_pending(tensors, "stablehlo");
  return aten::lower_pending(tensors, *backends::backend_for(*platform)).text;
}

}  // namespace

void bind_tracing(py::module_& module) {
  module.def("make_placeholder", aten::make_placeholder);
  module.def("depends_on_placeholder", aten::depends_on_placeholder);
  module.def("is_pending", is_pending);
  module.def("_is_placeholder", is_placeholder);
  module.def("_get_tensors_handle", handles_of);

  module.def("begin_trace", aten::begin_trace);
  module.def("end_trace", aten::end_trace);
  module.def("is_tracing", [] { return tape::Trace::current() != nullptr; });
  module.def("tape_position", tape::Tape::position);

  py::class_<aten::Function>(module, "Function", py::module_local())
      .def_property_readonly("key",
                             [](const aten::Function& function) {
                               return fmt::format("{:016x}{:016x}", function.graph->key.high,
                                                  function.graph->key.low);
                             })
      .def_property_readonly("argument_count", [](const aten::Function& function) {
        return function.graph->argument_types.size();
      });
  module.def("capture", aten::capture);
  module.def("call", aten::call);
  module.def("while_loop", aten::while_loop);
  module.def("scan", aten::scan, py::arg("body"), py::arg("carried"), py::arg("sliced"), py::arg("rest"),
             py::arg("length"), py::arg("reverse"), py::arg("offloaded") = 0);

  py::class_<aten::CapturedStep>(module, "CapturedStep", py::module_local())
      .def(py::init<const Tensors&>())
      .def("abandon", &aten::CapturedStep::abandon)
      .def("finish", &aten::CapturedStep::finish)
      .def("difference_from", &aten::CapturedStep::difference_from)
      .def("replay", &aten::CapturedStep::replay);

  module.def("_get_xla_tensors_text",
             [](const Tensors& tensors) { return aten::print_pending(tensors, "text"); });
  module.def("_get_xla_tensors_hlo",
             [](const Tensors& tensors) { return aten::print_pending(tensors, "hlo"); });
  module.def("pending_module", aten::pending_module);
  module.def("stablehlo_of", stablehlo_of, py::arg("tensors"), py::arg("platform") = py::none());
}

}  // namespace lazuli::bindings
