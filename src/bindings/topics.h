// The parts of the `_XLAC` module.
#pragma once

#include <pybind11/pybind11.h>

namespace lazuli::bindings {

namespace py = pybind11;

// For every function that may take a device's lock or wait.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_interpreter(py::module_& module);
void bind_settings(py::module_& module);
void bind_plugins(py::module_& module);
void bind_runtime(py::module_& module);
void bind_metrics(py::module_& module);
void bind_tensors(py::module_& module);
void bind_tracing(py::module_& module);
void bind_sharding(py::module_& module);
void bind_manual(py::module_& module);
void bind_diagnostics(py::module_& module);
void bind_interchange(py::module_& module);
void bind_operators(py::module_& module);
void bind_collectives(py::module_& module);
void bind_offloading(py::module_& module);
void bind_planning(py::module_& module);
void bind_recovery(py::module_& module);

}  // namespace lazuli::bindings
