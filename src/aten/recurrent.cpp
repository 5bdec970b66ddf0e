// The operators of lower/recurrent.cpp, and the same in PyTorch's own: for replays, and for second
// derivatives.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/threshold_backward.h>
#include <torch/library.h>

#include <algorithm>

#include "lower/recurrent_cells.h"

namespace lazuli::aten {
namespace {

using at::Tensor;
using lower::RecurrentKind;
using Tensors = std::vector<Tensor>;

struct Math {
  using Array = Tensor;

  static Tensor sigmoid(const Tensor& x) { return x.sigmoid(); }
  static Tensor tanh(const Tensor& x) { return x.tanh(); }
  static Tensor relu(const Tensor& x) { return x.relu(); }
  static Tensor through_relu(const Tensor& grad, const Tensor& y) {
    return at::threshold_backward(grad, y, 0);
  }
};

using Cell = lower::RecurrentCell<Math>;

Tensor widened(const Tensor& x) { return x.to(c10::promoteTypes(x.scalar_type(), c10::kFloat)); }

std::tuple<Tensor, Tensor, Tensor> unrolled(std::string_view name, const Tensor& from_input,
                                            const Tensor& first_state, const Tensor& first_cell,
                                            const Tensor& weight, const std::optional<Tensor>& bias) {
  const RecurrentKind kind = RecurrentKind::named(name);
  Tensors states, saved;
  Tensor state = first_state, cell = widened(first_cell);
  for (const Tensor& gates : widened(from_input).unbind()) {
    const Tensor from_state = widened(at::linear(state.to(weight.scalar_type()), weight, bias));
    const Cell::Step step = Cell::forward(kind, gates.chunk(kind.gates, 1), from_state.chunk(kind.gates, 1),
                                          widened(state), cell);
    state = states.emplace_back(step.state.to(state.scalar_type()));
    cell = step.cell;
    saved.push_back(at::cat(step.saved, 1));
  }
  return {at::stack(states), cell.to(first_cell.scalar_type(), /*non_blocking=*/false, /*copy=*/true),
          at::stack(saved)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> unrolled_backward(std::string_view name, const Tensor& of_states,
                                                             const Tensor& of_last_cell, const Tensor& saved,
                                                             const Tensor& weight) {
  const RecurrentKind kind = RecurrentKind::named(name);
  Tensors of_input_gates(saved.size(0)), of_state_gates(saved.size(0));
  Tensor of_cell = widened(of_last_cell), of_state = of_cell.new_zeros(of_cell.sizes());
  for (int64_t position = saved.size(0) - 1; position >= 0; --position) {
    const Cell::Gradients step = Cell::backward(kind, saved[position].chunk(kind.saved, 1),
                                                of_state + widened(of_states[position]), of_cell);
    of_input_gates[position] = at::cat(step.of_input_gates, 1).to(weight.scalar_type());
    of_state_gates[position] = at::cat(step.of_state_gates, 1).to(weight.scalar_type());
    of_state = widened(of_state_gates[position].mm(weight));
    if (step.of_state.defined()) of_state = step.of_state + of_state;
    of_cell = step.of_cell;
  }
  return {at::stack(of_input_gates), at::stack(of_state_gates), of_state.to(of_states.scalar_type()),
          of_cell.to(of_last_cell.scalar_type(), /*non_blocking=*/false, /*copy=*/true)};
}

TORCH_LIBRARY_FRAGMENT(lazuli, library) {
  const std::string forward =
      "(str kind, Tensor from_input, Tensor state, Tensor cell, Tensor weight, Tensor? bias) -> (Tensor, "
      "Tensor, Tensor)";
  library.def(("recurrence" + forward).c_str(), torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(unrolled)));
  library.def(("unrolled_recurrence" + forward).c_str(), TORCH_FN(unrolled));
  library.def(
      "recurrence_backward(str kind, Tensor of_states, Tensor of_cell, Tensor saved, Tensor weight) -> "
      "(Tensor, Tensor, Tensor, Tensor)",
      torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(unrolled_backward)));
}

}  // namespace
}  // namespace lazuli::aten
