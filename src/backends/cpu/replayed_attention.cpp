// CPU kernels for our own operators of attention, so that they can be replayed. What these refuse is
// compiled.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "backends/cpu/flash.h"

namespace lazuli::cpu {
namespace {

using at::Tensor;
using torch::jit::Stack;

class Arguments {
 public:
  Arguments(const c10::OperatorHandle& op, Stack& stack)
      : schema_(op.schema()), values_(torch::jit::pop(stack, schema_.arguments().size())) {}

  const c10::IValue& operator[](std::string_view name) const {
    return values_[schema_.argumentIndexWithName(name).value()];
  }

  Tensor tensor(std::string_view name) const { return (*this)[name].toOptional<Tensor>().value_or(Tensor()); }

  Tensor widened(std::string_view name) const {
    const Tensor wide = tensor(name).to(c10::kFloat);
    return wide.stride(-1) == 1 ? wide : wide.contiguous();
  }

  Flash flash() const {
    const Tensor query = tensor("query"), value = tensor("value");
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor("query_segments").defined() && !tensor("key_ranges").defined() &&
                                    !tensor("seed").defined() && (*this)["soft_cap"].isNone() &&
                                    !(*this)["mask_requires_grad"].toBool() &&
                                    query.scalar_type() != c10::kDouble && query.size(3) == value.size(3) &&
                                    query.numel() > 0 && value.numel() > 0,
                                "attention with these arguments needs tensors on the xla device");
    const auto for_each_head = [&](const Tensor& x) {
      return x.size(1) == query.size(1) ? x : x.repeat_interleave(query.size(1) / x.size(1), 1);
    };
    Tensor mask = tensor("mask");
    while (mask.defined() && mask.dim() < 4) mask = mask.unsqueeze(0);
    return {.query = widened("query"),
            .key = for_each_head(widened("key")),
            .value = for_each_head(widened("value")),
            .mask = mask,
            .is_causal = (*this)["is_causal"].toBool(),
            .scale = (*this)["scale"].toOptional<double>()};
  }

 private:
  const c10::FunctionSchema& schema_;
  Stack values_;
};

void forward(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments arguments(op, *stack);
  const std::vector<Tensor> results = arguments.flash().forward();
  torch::jit::push(*stack, results[0].to(arguments.tensor("query").scalar_type()), results[1],
                   results[1].new_ones(results[1].sizes()));
}

void backward(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments arguments(op, *stack);
  TORCH_CHECK_NOT_IMPLEMENTED(!arguments.tensor("grad_logsumexp").defined(),
                              "the gradient of a logsumexp needs tensors on the xla device");
  const std::vector<Tensor> grads = arguments.flash().backward(
      arguments.widened("grad_result"), arguments.widened("result"), arguments.tensor("logsumexp"));
  const Tensor key = arguments.tensor("key");
  const auto for_each_key = [&](const Tensor& x) {
    return (x.size(1) == key.size(1) ? x : x.unflatten(1, {key.size(1), -1}).sum(2)).to(key.scalar_type());
  };
  torch::jit::push(*stack, grads[0].to(key.scalar_type()), for_each_key(grads[1]), for_each_key(grads[2]),
                   Tensor());
}

TORCH_LIBRARY_IMPL(lazuli, CPU, library) {
  library.impl("attention_forward", torch::CppFunction::makeFromBoxedFunction<forward>());
  library.impl("attention_backward", torch::CppFunction::makeFromBoxedFunction<backward>());
}

}  // namespace
}  // namespace lazuli::cpu
