// The registry of lowerings, and the way from an operator without one to its decomposition in Python.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <utility>

#include "aten/fallback.h"
#include "aten/registration.h"
#include "bindings/topics.h"

namespace lazuli::bindings {
namespace {

// Takes an operator's name and overload, and gives a function or None. Lives as long as the process.
py::handle find_decomposition;

// On the stack, these three enums are plain integers.
py::object to_python(const c10::IValue& value, const c10::Argument& argument) {
  const auto optional = argument.real_type()->cast<c10::OptionalType>();
  const c10::TypeKind kind = (optional ? optional->getElementType() : argument.real_type())->kind();
  const auto borrow = [](auto* object) {
    return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(object));
  };
  if (value.isInt() && kind == c10::TypeKind::ScalarTypeType)
    return borrow(torch::getTHPDtype(value.toScalarType()));
  if (value.isInt() && kind == c10::TypeKind::LayoutType)
    return borrow(torch::getTHPLayout(value.toLayout()));
  if (value.isInt() && kind == c10::TypeKind::MemoryFormatType) return py::cast(value.toMemoryFormat());
  return torch::jit::toPyObject(value);
}

// Keeps tensor subclasses and function modes from seeing a decomposition's parts.
class WithoutTorchFunction {
  using State = at::impl::PythonTorchFunctionTLS;

 public:
  WithoutTorchFunction() { State::set_disabled_state(at::impl::ALL_DISABLED); }
  WithoutTorchFunction(const WithoutTorchFunction&) = delete;
  WithoutTorchFunction& operator=(const WithoutTorchFunction&) = delete;
  ~WithoutTorchFunction() { State::set_disabled_state(before_); }

 private:
  at::impl::TorchFunctionDisabledState before_ = State::get_disabled_state();
};

bool decompose(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const py::gil_scoped_acquire gil;
  const c10::FunctionSchema& schema = op.schema();
  const py::object function = find_decomposition(schema.name(), schema.overload_name());
  if (function.is_none()) return false;

  const size_t count = schema.arguments().size();
  py::list args;
  py::dict kwargs;
  for (size_t i = 0; i < count; ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const py::object value = to_python(torch::jit::peek(stack, i, count), argument);
    if (argument.kwarg_only()) {
      kwargs[argument.name().c_str()] = value;
    } else {
      args.append(value);
    }
  }
  const WithoutTorchFunction as_one_kernel;
  const py::object result = function(*args, **kwargs);
  if (result.is(py::handle(Py_NotImplemented))) return false;

  torch::jit::drop(stack, count);
  const auto& returns = schema.returns();
  for (size_t i = 0; i < returns.size(); ++i) {
    const py::object value = returns.size() == 1 ? result : result[py::int_(i)];
    const bool is_undefined = value.is_none() && returns[i].type()->kind() == c10::TypeKind::TensorType;
    stack.push_back(is_undefined ? at::Tensor() : torch::jit::toIValue(value, returns[i].real_type()));
  }
  return true;
}

}  // namespace

void bind_operators(py::module_& module) {
  aten::register_lowerings();
  module.def("lowered_overloads", aten::lowered_overloads);
  module.def("set_decompositions", [](py::function find) {
    find_decomposition = find.release();
    aten::set_decomposer(decompose);
  });
}

}  // namespace lazuli::bindings
