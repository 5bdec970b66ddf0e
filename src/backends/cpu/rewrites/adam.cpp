// Adam for all the parameters in calls of our kernel.
#include <algorithm>

#include "backends/cpu/rewrites/rewrites.h"
#include "hlo/elementwise.h"
#include "hlo/printer.h"
#include "hlo/shape.h"

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

// XLA's time for a call that works in place grows with the cube of its operands.
constexpr int64_t kMostParametersInCall = 48;

// Numbers from the host are all decoded alike. Doing that once saves XLA a kernel for each.
Value stacked(Values numbers) {
  const Node& first = numbers[0].node();
  const auto is_alike = [&](Value x) {
    return x.node().op == first.op && x.dtype() == numbers[0].dtype() &&
           x.node().operands[0].dtype() == first.operands[0].dtype();
  };
  const bool is_decoded = (first.op == "stablehlo.convert" || first.op == "stablehlo.bitcast_convert") &&
                          std::ranges::all_of(numbers, is_alike);
  for (Value& number : numbers)
    number = is_decoded ? number.node().operands[0] : reshape(number, {1}).weakened(false);
  if (!is_decoded) return concatenate(numbers, 0);
  return emit(first.op, {stacked(numbers)}, {first.types[0].dtype, {std::ssize(numbers)}});
}

Value as_vector(Values numbers) {
  for (Value& number : numbers) number = convert(reshape(number, {}), DType::kFloat64).weakened();
  return stacked(numbers);
}

}  // namespace

bool Rewrites::adam(const AdamStep& step) {
  const auto is_float32 = [](Value x) { return x.dtype() == DType::kFloat32; };
  const auto may_update = [&](const Values* list) { return kernels_.are_on_for_copies(*list); };
  if (!std::ranges::all_of(step.state, may_update) || is_off(Family::kAdam) ||
      !std::ranges::all_of(*step.state[0], is_float32))
    return false;
  // In the order of kernels/adam.cpp.
  const Values settings{step.shrink, step.decay, 1 - step.beta1, step.beta2, 1 - step.beta2, step.eps};
  const Value counts = unsqueeze(as_vector(step.counts), 1);
  const Value corrections = convert(
      concatenate({step.rate / (1 - power(step.beta1, counts)), sqrt(1 - power(step.beta2, counts))}, 1),
      DType::kFloat32);
  const Value table = convert(as_vector(settings), DType::kFloat32);
  const int64_t count = std::ssize(step.grads);
  for (int64_t first = 0; first < count; first += kMostParametersInCall) {
    const int64_t end = std::min(first + kMostParametersInCall, count);
    Values operands;
    for (const Values* const list : step.state)
      operands.insert(operands.end(), list->begin() + first, list->begin() + end);
    const std::vector<Type> types = types_of(operands);
    operands.insert(operands.end(), step.grads.begin() + first, step.grads.begin() + end);
    operands.insert(operands.end(), {table, slice_axis(corrections, 0, first, end)});
    const Values results = kernels_.call_undivided(Kernel::kAdam, operands, types, {}, types.size());
    for (auto next = results.begin(); Values* const list : step.state) {
      std::copy_n(next, end - first, list->begin() + first);
      next += end - first;
    }
  }
  return true;
}

}  // namespace lazuli::cpu
