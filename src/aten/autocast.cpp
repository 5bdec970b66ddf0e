// torch.autocast("xla"). Operators are cast as on CUDA, by PyTorch's own lists. Those that only the CPU casts
// run in float32, as they do there, since their kernels may lack the 16-bit dtypes.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <map>
#include <span>
#include <string>

namespace lazuli::aten {
namespace {

using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;

std::span<IValue> arguments_to_cast(const c10::OperatorHandle& op, Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

bool is_eligible(const IValue& value) {
  return value.isTensor() && at::autocast::is_eligible(value.toTensor(), c10::kXLA);
}

void call_without_autocast(const c10::OperatorHandle& op, Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(DispatchKey::AutocastXLA);
  op.callBoxed(stack);
}

void call_in(c10::ScalarType dtype, const c10::OperatorHandle& op, Stack& stack) {
  for (IValue& argument : arguments_to_cast(op, stack)) {
    if (argument.isTensor()) {
      argument = at::autocast::cached_cast(dtype, argument.toTensor(), c10::kXLA);
    } else if (argument.isTensorList()) {
      argument = at::autocast::cached_cast(dtype, at::TensorList(argument.toTensorVector()), c10::kXLA);
    }
  }
  call_without_autocast(op, stack);
}

void in_lower_precision(const c10::OperatorHandle& op, Stack* stack) {
  call_in(at::autocast::get_autocast_dtype(c10::kXLA), op, *stack);
}

void in_float32(const c10::OperatorHandle& op, Stack* stack) { call_in(c10::kFloat, op, *stack); }

void in_widest_dtype(const c10::OperatorHandle& op, Stack* stack) {
  const c10::ScalarType lower = at::autocast::get_autocast_dtype(c10::kXLA);
  const auto is_wider = [&](const IValue& value) {
    return is_eligible(value) && value.toTensor().scalar_type() != lower;
  };
  call_in(std::ranges::any_of(arguments_to_cast(op, *stack), is_wider) ? c10::kFloat : lower, op, *stack);
}

// For operators with a `dtype` argument, where the caller's own choice stands.
void with_float32_result(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = arguments_to_cast(op, *stack);
  IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
  if (dtype.isNone() && is_eligible(arguments[0])) dtype = c10::kFloat;
  call_without_autocast(op, *stack);
}

template <c10::BoxedKernel::BoxedKernelFunction* kKernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kKernel>();
}

std::map<std::string, torch::CppFunction (*)()> policies() {
  std::map<std::string, torch::CppFunction (*)()> found;
  const auto add = [&](auto policy, std::initializer_list<const char*> names) {
    for (const char* name : names) found.emplace(std::string("aten::") + name, policy);
  };
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): a name and its overload are joined on purpose.
#define LAZULI_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  add(boxed<in_lower_precision>, {AT_FORALL_LOWER_PRECISION_FP(LAZULI_NAME) "_native_multi_head_attention"});
  add(boxed<in_float32>, {AT_FORALL_FP32(LAZULI_NAME) "norm.Scalar", "norm.ScalarOpt_dim"});
  add(boxed<with_float32_result>, {AT_FORALL_FP32_SET_OPT_DTYPE(LAZULI_NAME)});
  add(boxed<in_widest_dtype>, {AT_FORALL_PROMOTE(LAZULI_NAME) "index_copy"});
#undef LAZULI_NAME
  // NOLINTEND(bugprone-suspicious-missing-comma)
  // These promote by themselves.
  add(torch::CppFunction::makeFallthrough, {"cat", "stack"});

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (name.getNamespace() == "aten" &&
        dispatcher.findOp(name)->hasKernelForDispatchKey(DispatchKey::AutocastCPU))
      found.emplace(toString(name), boxed<in_float32>);
  }
  return found;
}

TORCH_LIBRARY_IMPL(_, AutocastXLA, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastXLA, library) {
  for (const auto& [name, make_kernel] : policies()) library.impl(name.c_str(), make_kernel());
}

}  // namespace
}  // namespace lazuli::aten
