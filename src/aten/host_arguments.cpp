// Composite operators that read a tensor's memory themselves, without asking where it is. A storage on the
// device has nothing mapped at its address, so they must be stopped before they run.
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "aten/errors.h"

namespace lazuli::aten {
namespace {

using c10::DispatchKey;

// They read only their `batch_sizes`.
constexpr auto kOnPackedSequences =
    std::to_array<std::string_view>({"aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"});

// The starts of the names of those that read all their tensors.
constexpr auto kOnlyForCpu = std::to_array<std::string_view>(
    {"aten::fbgemm_", "aten::_sobol_engine_", "aten::_grid_sampler_2d_cpu_fallback",
     "aten::_nnpack_spatial_convolution", "aten::_reshape_from_tensor", "aten::_rowwise_prune",
     "aten::_saturate_weight_to_fp16", "aten::choose_qparams_optimized"});

void run_on_packed_sequence(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto position = static_cast<size_t>(schema.argumentIndexWithName("batch_sizes").value_or(0));
  const at::Tensor& batch_sizes = torch::jit::peek(*stack, position, schema.arguments().size()).toTensor();
  if (batch_sizes.is_xla()) {
    throw_for_torch(
        {ErrorKind::kValue,
         fmt::format("batch_sizes must be on the CPU, but is on {}. Move a PackedSequence with its own "
                     "`to`, which leaves batch_sizes where it is",
                     batch_sizes.device().str())},
        op.operator_name().name);
  }
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

void refuse(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  throw_for_torch(
      {ErrorKind::kNotImplemented, "this operator takes only tensors on the CPU; move them there first"},
      op.operator_name().name);
}

// A composite would otherwise run under autograd's key, before the device's is reached.
template <c10::KernelFunction::BoxedKernelFunction* kKernel>
void intercept(torch::Library& library, const c10::OperatorName& name) {
  for (const DispatchKey key : {DispatchKey::XLA, DispatchKey::AutogradXLA}) {
    library.impl(toString(name).c_str(),
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<kKernel>()));
  }
}

TORCH_LIBRARY_FRAGMENT(aten, library) {
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.overload_name == "data" && std::ranges::count(kOnPackedSequences, name.name) > 0)
      intercept<run_on_packed_sequence>(library, name);
    if (std::ranges::any_of(kOnlyForCpu,
                            [&](std::string_view start) { return name.name.starts_with(start); }))
      intercept<refuse>(library, name);
  }
}

}  // namespace
}  // namespace lazuli::aten
