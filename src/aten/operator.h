// One overload of an ATen operator together with the lowering that serves it, and the one walk over a call's
// arguments that both the memo's key and the lowering's inputs come from.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_local_scalar_dense_native.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/hash.h"
#include "base/metrics.h"
#include "lower/registry.h"

namespace lazuli::aten {

using Arguments = std::span<c10::IValue>;

struct Operator {
  // Nothing if the overload's arguments do not fit the lowering's parameters.
  static std::optional<Operator> match(const c10::OperatorHandle& handle, const lower::Lowering& lowering);

  c10::OperatorHandle handle;
  const lower::Lowering* lowering;
  std::string name;  // As users know it: no namespace and no overload.
  Hash identity;
  size_t argument_count;
  size_t input_count;  // The arguments before the out= tensors.
  // The arguments that take the lowering's results: self, the out= tensors, or none.
  std::vector<size_t> destinations;
  metrics::Counter* counter;

  bool has_out() const { return input_count != argument_count; }
};

// How a number on the host takes part in type promotion.
enum class HostKind : uint8_t { kNumber, kTensor };

namespace detail {

inline bool is_special(const lower::Parameter& parameter, const c10::Scalar& number) {
  return !parameter.special.empty() && !number.isComplex() &&
         std::ranges::any_of(parameter.special, [real = number.toDouble()](double special) {
           return real == special && std::signbit(real) == std::signbit(special);
         });
}

template <typename Visitor>
void visit_tensor(const at::Tensor& tensor, const lower::Parameter& parameter, Visitor& visitor) {
  if (!tensor.defined()) {
    visitor.none();
  } else if (tensor.is_cpu() && tensor.dim() == 0 && !parameter.mutated &&
             parameter.kind != lower::Kind::kType) {
    const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    visitor.host(at::native::_local_scalar_dense_cpu(tensor), tensor.scalar_type(),
                 is_number ? HostKind::kNumber : HostKind::kTensor);
  } else {
    visitor.device(tensor);
  }
}

template <typename Visitor>
void visit_value(const c10::IValue& value, const lower::Parameter& parameter, Visitor& visitor) {
  if (value.isTensor()) return visit_tensor(value.toTensor(), parameter, visitor);
  if (value.isNone()) return visitor.none();
  const c10::Scalar number = value.toScalar();
  if (is_special(parameter, number)) return visitor.constant(number);
  visitor.host(number, number.type(), HostKind::kNumber);
}

}  // namespace detail

// For each parameter, calls `begin` and then one of the visitor's other functions, or for a list, `list` and
// then one for each element.
template <typename Visitor>
void visit_arguments(const Operator& op, Arguments arguments, Visitor& visitor) {
  using enum lower::Kind;
  for (size_t i = 0; const lower::Parameter& parameter : op.lowering->parameters) {
    visitor.begin(parameter);
    const c10::IValue* argument = i < op.input_count ? &arguments[i++] : nullptr;
    switch (parameter.kind) {
      case kValue:
      case kAsIs:
      case kScalar:
      case kElement:
      case kType:
        detail::visit_value(*argument, parameter, visitor);
        break;
      case kValues:
      case kIndices:
        visitor.list(argument->toListRef().size());
        for (const c10::IValue& element : argument->toListRef())
          detail::visit_value(element, parameter, visitor);
        break;
      case kSeed:
        visitor.seed(argument);
        break;
      case kUnused:
        visitor.unused(*argument);
        break;
      default:
        argument->isNone() ? visitor.none() : visitor.attribute(*argument);
    }
  }
}

}  // namespace lazuli::aten
