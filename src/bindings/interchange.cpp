// StableHLO and memory, to and from other libraries.
#include <torch/csrc/utils/pybind.h>

#include <mutex>

#include "aten/shared_memory.h"
#include "aten/tensor.h"
#include "aten/tracing.h"
#include "bindings/topics.h"
#include "compile/program_text.h"
#include "hlo/printer.h"
#include "runtime/runtime.h"
#include "tape/foreign.h"

namespace lazuli::bindings {
namespace {

using aten::Tensors;
using Types = std::vector<std::pair<hlo::Dims, c10::ScalarType>>;

hlo::Type type_of(const hlo::Dims& dims, c10::ScalarType dtype) {
  require(std::ranges::all_of(dims, [](int64_t size) { return size >= 0; }), ErrorKind::kValue,
          "{} is not a shape", dims);
  return {aten::to_hlo(dtype), dims};
}

Tensors record_foreign(std::string operation, const Tensors& operands, const Types& results,
                       std::string attributes, std::vector<std::string> regions,
                       std::vector<std::string> declarations, bool has_effect) {
  runtime::Device& device = aten::common_device(operands);
  std::vector<hlo::Type> from, to;
  for (const at::Tensor& operand : operands) from.push_back(aten::view_of(operand).type());
  for (const auto& [dims, dtype] : results) to.push_back(type_of(dims, dtype));
  tape::ForeignText text{std::move(operation), std::move(attributes), std::move(regions),
                         std::move(declarations), has_effect};
  return aten::record_op(device, foreign_op(std::move(text), from, to), operands);
}

std::string export_function(const aten::Function& function, bool as_hlo) {
  require(!function.graph->has_effect, ErrorKind::kNotImplemented,
          "a function with a collective or another side effect cannot be exported");
  std::string text = compile::lower_for_export(function.graph->graph, function.graph->scalars);
  return as_hlo ? runtime::Runtime::get().compiler().to_hlo(std::move(text)) : text;
}

// Freeing another library's array may need the GIL, and a buffer may be freed under a device's lock. So the
// interpreter does it, when it next can.
void free_later(const c10::Storage* storage) {
  static std::mutex mutex;
  static auto& waiting = *new std::vector<std::unique_ptr<const c10::Storage>>;
  const auto free_all = [](void* /*argument*/) {
    std::unique_lock lock(mutex);
    const auto taken = std::exchange(waiting, {});
    lock.unlock();
    return 0;
  };
  const std::scoped_lock lock(mutex);
  waiting.emplace_back(storage);
  if (Py_IsInitialized() != 0) Py_AddPendingCall(free_all, nullptr);
}

}  // namespace

void bind_interchange(py::module_& module) {
  module.def("record_foreign", record_foreign, py::arg("operation"), py::arg("operands"), py::arg("results"),
             py::arg("attributes") = "", py::arg("regions") = py::tuple(),
             py::arg("declarations") = py::tuple(), py::arg("has_effect") = false);
  module.def("export_function", export_function, py::arg("function"), py::arg("as_hlo") = false);
  module.def("hlo_proto", [](std::string stablehlo) {
    return py::bytes(runtime::Runtime::get().compiler().to_hlo(std::move(stablehlo), /*as_proto=*/true));
  });
  module.def("mlir_type",
             [](const hlo::Dims& dims, c10::ScalarType dtype) { return mlir_name(type_of(dims, dtype)); });
  module.def("mlir_string", [](std::string_view text) { return hlo::quoted(text); });
  module.def("lend_memory", aten::lend);
  module.def("borrow_memory", [](const at::Tensor& other) {
    return aten::borrow_from(
        other, std::shared_ptr<const c10::Storage>(new c10::Storage(other.storage()), free_later));
  });
}

}  // namespace lazuli::bindings
