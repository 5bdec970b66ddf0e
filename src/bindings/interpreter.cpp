// Living with the interpreter: its exceptions, its lock, its signals and its exit.
#include <pthread.h>
#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <cstdint>
#include <exception>
#include <optional>
#include <string>

#include "base/completion.h"
#include "base/process.h"
#include "bindings/topics.h"
#include "tape/placeholder_error.h"

namespace lazuli::bindings {
namespace {

pthread_t main_thread;
PyObject* placeholder_error = nullptr;
thread_local int64_t placeholder_errors_in_torch = 0;

// PyTorch asks such an exception for its Python type.
struct PlaceholderErrorInTorch final : torch::PyTorchError {
  using PyTorchError::PyTorchError;
  PyObject* python_type() override { return placeholder_error; }
};

// Only the main thread handles signals. Others leave the GIL alone, which also keeps daemon threads safe at
// exit.
void wait_and_handle_signals(const std::function<bool()>& wait_briefly) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check() != 0) released.emplace();
  while (!wait_briefly()) {
    if (pthread_equal(pthread_self(), main_thread) == 0) continue;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
  // Python ends a daemon thread that asks for the GIL during the exit, and through C++ frames that is an
  // abort.
  while (Py_IsInitialized() == 0 && pthread_equal(pthread_self(), main_thread) == 0) pause();
}

py::object exception_type(ErrorKind kind) {
  const auto builtin = [](PyObject* type) { return py::reinterpret_borrow<py::object>(type); };
  switch (kind) {
      // clang-format off
    case ErrorKind::kIndex: return builtin(PyExc_IndexError);
    case ErrorKind::kValue: return builtin(PyExc_ValueError);
    case ErrorKind::kType: return builtin(PyExc_TypeError);
    case ErrorKind::kNotImplemented: return builtin(PyExc_NotImplementedError);
    case ErrorKind::kOutOfMemory: return py::module_::import("torch").attr("OutOfMemoryError");
    case ErrorKind::kLinAlg: return py::module_::import("torch.linalg").attr("LinAlgError");
    case ErrorKind::kRuntime: break;
      // clang-format on
  }
  return builtin(PyExc_RuntimeError);
}

void translate(
    std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param): pybind11's signature.
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const tape::PlaceholderError& error) {
    py::set_error(placeholder_error, error.what());
  } catch (const Error& error) {
    py::set_error(exception_type(error.kind()), error.what());
  }
}

}  // namespace

void bind_interpreter(py::module_& module) {
  main_thread = py::module_::import("threading").attr("main_thread")().attr("ident").cast<pthread_t>();
  pthread_atfork(nullptr, nullptr, [] { main_thread = pthread_self(); });
  set_waiter(wait_and_handle_signals);
  placeholder_error =
      py::exception<tape::PlaceholderError>(module, "PlaceholderError", PyExc_RuntimeError).release().ptr();
  tape::PlaceholderError::throw_for_python = [](const std::string& message) {
    ++placeholder_errors_in_torch;
    throw PlaceholderErrorInTorch(message);
  };
  module.def("placeholder_error_count", [] { return placeholder_errors_in_torch; });
  py::register_local_exception_translator(translate);
  module.def("prepare_for_exit", process::prepare_for_exit);
}

}  // namespace lazuli::bindings
