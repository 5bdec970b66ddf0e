#include "aten/attention_operators.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <cmath>
#include <limits>

namespace lazuli::aten {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::jit::Stack;
using Tensors = std::vector<Tensor>;

// The arguments that both passes start with, and their positions.
constexpr std::string_view kOperands =
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? query_segments, Tensor? key_segments, "
    "Tensor? key_ranges, Tensor? seed, float dropout_p, bool is_causal, float? scale, float? soft_cap, bool "
    "mask_requires_grad";
enum Operand : uint8_t {
  kQuery,
  kKey,
  kValue,
  kMask,
  kQuerySegments,
  kKeySegments,
  kKeyRanges,
  kSeed,
  kDropout,
  kIsCausal,
  kScale,
  kSoftCap,
  kMaskRequiresGrad,
  kOperandCount
};

Tensor tensor_in(const c10::IValue& value) { return value.isNone() ? Tensor() : value.toTensor(); }
c10::IValue or_none(const Tensor& tensor) { return tensor.defined() ? tensor : c10::IValue(); }

Tensors call(const c10::OperatorHandle& op, Stack stack) {
  op.callBoxed(stack);
  Tensors results;
  for (const c10::IValue& result : stack) results.push_back(tensor_in(result));
  return results;
}

c10::OperatorHandle operator_named(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

Tensors call_forward(Stack operands) {
  static const c10::OperatorHandle op = operator_named("lazuli::attention_forward");
  return call(op, std::move(operands));
}

// A result lies as its operand does, so that one from a transposed projection goes back without a copy.
void forward_on_meta(const c10::OperatorHandle& /*op*/, Stack* stack) {
  const Stack operands = torch::jit::pop(*stack, kOperandCount);
  const Tensor &query = operands[kQuery].toTensor(), &value = operands[kValue].toTensor();
  TORCH_CHECK(
      query.dim() == 4 && value.dim() == 4,
      "attention: expected tensors of the shape [batch, heads, positions, features], but got a query of ",
      query.sym_sizes(), " and a value of ", value.sym_sizes());
  c10::SymDimVector sizes(query.sym_sizes().begin(), query.sym_sizes().end());
  sizes[3] = value.sym_size(3);
  const auto wide = c10::promoteTypes(query.scalar_type(), c10::kFloat);
  const Tensor logsumexp = query.new_empty_symint(query.sym_sizes().slice(0, 3), query.options().dtype(wide));
  torch::jit::push(*stack,
                   sizes[3] == query.sym_size(3) ? at::empty_like(query) : query.new_empty_symint(sizes),
                   logsumexp, at::empty_like(logsumexp));
}

void backward_on_meta(const c10::OperatorHandle& op, Stack* stack) {
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  for (const Operand each : {kQuery, kKey, kValue})
    stack->emplace_back(at::empty_like(arguments[each].toTensor()));
  const Tensor mask = arguments[kMaskRequiresGrad].toBool() ? tensor_in(arguments[kMask]) : Tensor();
  stack->emplace_back(mask.defined() ? mask.new_empty_symint(mask.sym_sizes()) : Tensor());
}

Tensor visible_keys(const Stack& operands, const Tensor& scores) {
  const Tensor keys = at::arange(scores.size(3), scores.options().dtype(c10::kInt));
  Tensor seen = scores.new_ones({scores.size(2), scores.size(3)}, c10::kBool);
  if (operands[kIsCausal].toBool()) seen = seen.tril();
  if (const Tensor segments = tensor_in(operands[kQuerySegments]); segments.defined()) {
    const Tensor same = segments.unsqueeze(2).eq(operands[kKeySegments].toTensor().unsqueeze(1));
    seen = seen.logical_and(same.unsqueeze(1));
  }
  if (const Tensor ranges = tensor_in(operands[kKeyRanges]); ranges.defined()) {
    const Tensor inside = keys.ge(ranges.narrow(2, 0, 1)).logical_and(keys.lt(ranges.narrow(2, 1, 1)));
    seen = seen.logical_and(inside.unsqueeze(1));
  }
  const Tensor mask = tensor_in(operands[kMask]);
  return mask.defined() && mask.scalar_type() == c10::kBool ? seen.logical_and(mask) : seen;
}

// The forward pass in PyTorch's operators, which have derivatives of every order. It holds all the scores.
Tensors composite_attention(const Stack& operands) {
  constexpr double kHidden = -std::numeric_limits<double>::infinity();
  const Tensor &query = operands[kQuery].toTensor(), mask = tensor_in(operands[kMask]);
  const auto wide = c10::promoteTypes(query.scalar_type(), c10::kFloat);
  const auto for_each_head = [&](Operand which) {
    const Tensor& x = operands[which].toTensor();
    return x.to(wide).repeat_interleave(query.size(1) / x.size(1), 1);
  };
  Tensor scores = query.to(wide).matmul(for_each_head(kKey).mT());
  scores = scores.mul(operands[kScale].toOptional<double>().value_or(1 / std::sqrt(query.size(3))));
  if (const auto cap = operands[kSoftCap].toOptional<double>()) scores = scores.div(*cap).tanh().mul(*cap);
  if (mask.defined() && mask.is_floating_point()) scores = scores.add(mask);
  scores = at::where(visible_keys(operands, scores), scores, kHidden);
  Tensor weights = at::_safe_softmax(scores, -1);
  if (const double dropout = operands[kDropout].toDouble(); !operands[kSeed].isNone()) {
    static const c10::OperatorHandle kept = operator_named("lazuli::attention_kept");
    weights = weights.mul(call(kept, {operands[kSeed], dropout, scores.sizes()})[0]);
    weights = weights.mul(dropout == 1 ? 0 : 1 / (1 - dropout));
  }
  // The derivative of a logsumexp of nothing is NaN.
  const Tensor is_empty = scores.eq(kHidden).all(-1, /*keepdim=*/true);
  return {weights.matmul(for_each_head(kValue)).to(query.scalar_type()),
          scores.masked_fill(is_empty, 0).logsumexp(-1).masked_fill(is_empty.squeeze(-1), kHidden)};
}

Tensors differentiable_gradients(Stack operands, const Tensors& grads) {
  const c10::impl::ExcludeDispatchKeyGuard as_one_kernel(c10::autocast_dispatch_keyset);
  Tensors inputs;
  std::vector<Operand> positions;
  for (const Operand each : {kQuery, kKey, kValue, kMask}) {
    const Tensor x = tensor_in(operands[each]);
    if (!x.defined() || !x.requires_grad()) continue;
    // One tensor may be several operands, and each has its own gradient.
    operands[each] = inputs.emplace_back(x.alias());
    positions.push_back(each);
  }
  const Tensors results = composite_attention(operands);
  Tensor total = results[0].mul(grads[0]).sum();
  if (grads[1].defined()) total = total.add(results[1].nan_to_num(0, 0, 0).mul(grads[1]).sum());
  const Tensors found =
      torch::autograd::grad({total}, inputs, {}, /*retain_graph=*/true, /*create_graph=*/true);
  Tensors all(kMask + 1);
  for (size_t i = 0; i < found.size(); ++i) all[positions[i]] = found[i];
  return all;
}

struct Attention : torch::autograd::Function<Attention> {
  // The mask is the only optional operand with a gradient.
  static Tensors forward(AutogradContext* context, const Tensor& /*query*/, const Tensor& /*key*/,
                         const Tensor& /*value*/, const OptionalTensor& /*mask*/, const Stack* operands) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    Tensors results = call_forward(*operands), saved;
    for (const c10::IValue& each : std::span(*operands).first(kDropout)) saved.push_back(tensor_in(each));
    saved.insert(saved.end(), results.begin(), results.end());
    context->save_for_backward(saved);
    context->saved_data["numbers"] =
        c10::ivalue::Tuple::create(Stack(operands->begin() + kDropout, operands->end()));
    context->set_materialize_grads(false);
    context->mark_non_differentiable({results[2]});
    return results;
  }

  static Tensors backward(AutogradContext* context, Tensors grads) {
    static const c10::OperatorHandle op = operator_named("lazuli::attention_backward");
    const Tensors saved = context->get_saved_variables();
    const Tensor &result = saved[kDropout], &logsumexp = saved[kDropout + 1];
    Stack arguments;
    for (const Tensor& each : std::span(saved).first(kDropout)) arguments.push_back(or_none(each));
    for (const c10::IValue& each : context->saved_data["numbers"].toTupleRef().elements())
      arguments.push_back(each);
    if (!grads[0].defined()) grads[0] = at::zeros_like(result);
    Tensors found;
    if (at::GradMode::is_enabled()) {
      found = differentiable_gradients(std::move(arguments), grads);
    } else {
      // Every gradient is linear in these two, so they can take the correction of the weights.
      if (const Tensor& correction = saved.back();
          saved[kMask].defined() && saved[kMask].is_floating_point()) {
        grads[0] = grads[0].mul(correction.unsqueeze(-1)).to(result.scalar_type());
        if (grads[1].defined()) grads[1] = grads[1].mul(correction);
      }
      torch::jit::push(arguments, result, logsumexp, grads[0], or_none(grads[1]));
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      found = call(op, std::move(arguments));
    }
    found.emplace_back();
    return found;
  }
};

void forward_with_autograd(const c10::OperatorHandle& /*op*/, Stack* stack) {
  const Stack operands = torch::jit::pop(*stack, kOperandCount);
  const auto needs_gradient = [](const c10::IValue& x) {
    return x.isTensor() && x.toTensor().requires_grad();
  };
  const auto has_tangent = [](const c10::IValue& x) {
    return x.isTensor() && x.toTensor()._fw_grad(0).defined();
  };
  Tensors results;
  if (std::ranges::any_of(operands, has_tangent)) {
    results = composite_attention(operands);
    results.push_back(results[1].new_ones(results[1].sizes()));
  } else if (at::GradMode::is_enabled() && std::ranges::any_of(operands, needs_gradient)) {
    results = Attention::apply(operands[kQuery].toTensor(), operands[kKey].toTensor(),
                               operands[kValue].toTensor(), operands[kMask].toOptional<Tensor>(), &operands);
  } else {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    results = call_forward(operands);
  }
  torch::jit::push(*stack, results[0], results[1], results[2]);
}

}  // namespace

std::tuple<Tensor, Tensor> attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                     const OptionalTensor& mask, const OptionalTensor& query_segments,
                                     const OptionalTensor& key_segments, const OptionalTensor& key_ranges,
                                     double dropout, bool is_causal, std::optional<double> scale,
                                     std::optional<double> soft_cap) {
  TORCH_CHECK(0 <= dropout && dropout <= 1, "dropout probability has to be between 0 and 1, but got ",
              dropout);
  // The seed is a tensor, so that the backward pass can draw the same numbers, whoever has traced it.
  constexpr int64_t kSeeds = int64_t{1} << 62;
  const Tensor seed = dropout > 0 ? at::randint(kSeeds, {}, query.options().dtype(c10::kLong)) : Tensor();
  const Tensors results = call_forward(
      {query, key, value, mask, query_segments, key_segments, key_ranges, or_none(seed), dropout, is_causal,
       scale, soft_cap, at::GradMode::is_enabled() && mask && mask->defined() && mask->requires_grad()});
  return {results[0], results[1]};
}

namespace {

TORCH_LIBRARY_FRAGMENT(lazuli, library) {
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? mask=None, Tensor? query_segments=None, "
      "Tensor? key_segments=None, Tensor? key_ranges=None, float dropout_p=0., bool is_causal=False, "
      "float? scale=None, float? soft_cap=None) -> (Tensor, Tensor)",
      attention);
  library.def(
      c10::str("attention_forward(", kOperands, ") -> (Tensor result, Tensor logsumexp, Tensor correction)")
          .c_str());
  library.def(c10::str("attention_backward(", kOperands,
                       ", Tensor result, Tensor logsumexp, Tensor grad_result, Tensor? grad_logsumexp) -> "
                       "(Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
  library.def("attention_kept(Tensor seed, float dropout_p, int[] size) -> Tensor");
}

TORCH_LIBRARY_IMPL(lazuli, Meta, library) {
  library.impl("attention_forward", torch::CppFunction::makeFromBoxedFunction<forward_on_meta>());
  library.impl("attention_backward", torch::CppFunction::makeFromBoxedFunction<backward_on_meta>());
}

TORCH_LIBRARY_IMPL(lazuli, Autograd, library) {
  library.impl("attention_forward", torch::CppFunction::makeFromBoxedFunction<forward_with_autograd>());
}

}  // namespace
}  // namespace lazuli::aten
