// One direction of a recurrent layer, as a loop, so that a program's size does not grow with the sequence.
// The matmuls that do not depend on the position before are left to the caller, who does them all at once.
#include "hlo/loop.h"
#include "hlo/rewrites.h"
#include "lower/lowering.h"
#include "lower/matmul.h"
#include "lower/recurrent_cells.h"

namespace lazuli::lower {
namespace {

struct Math {
  using Array = Value;

  static Value sigmoid(Value x) { return logistic(x); }
  static Value tanh(Value x) { return hlo::tanh(x); }
  static Value relu(Value x) { return maximum(x, 0); }
  static Value through_relu(Value grad, Value y) { return select(y <= 0, 0, grad); }
};

using Cell = RecurrentCell<Math>;

Value row_of(Value stack, Value position) {
  const Value row = dynamic_slice(stack, {position, 0, 0}, resized(stack.dims(), 0, 1));
  return reshape(rewrites().moving_slice(row), dims_from(stack, 1));
}

Value with_row(Value stack, Value position, Value row) {
  return dynamic_update_slice(stack, unsqueeze(convert(row, stack.dtype()), 0), {position, 0, 0});
}

Values split(Value x, int64_t count) {
  const int64_t width = x.size(1) / count;
  Values parts;
  for (int64_t i = 0; i < count; ++i) parts.push_back(widen(slice_axis(x, 1, i * width, (i + 1) * width)));
  return parts;
}

void check_shapes(RecurrentKind kind, Value stack, int64_t arrays_in_stack, Value cell, Value weight) {
  require(cell.rank() == 2 && stack.rank() == 3 && stack.numel() > 0 &&
              dims_from(stack, 1) == Dims{cell.size(0), arrays_in_stack * cell.size(1)} &&
              only_float(weight).dims() == Dims{kind.gates * cell.size(1), cell.size(1)},
          "a sequence of shape {}, a state of shape {} and weights of shape {} do not fit", stack.dims(),
          cell.dims(), weight.dims());
}

// The states, the last cell, and what the gradient needs.
Values recurrence(const std::string& name, Value from_input, Value state, Value cell, Value weight,
                  Value bias) {
  const RecurrentKind kind = RecurrentKind::named(name);
  check_shapes(kind, from_input, kind.gates, cell, weight);
  const int64_t length = from_input.size(0), batch = cell.size(0), width = cell.size(1);
  Values carried{state,
                 widen(cell),
                 full(0, {state.dtype(), {length, batch, width}}),
                 full(0, {widened(state.dtype()), {length, batch, kind.saved * width}}),
                 from_input,
                 weight};
  if (bias.defined()) carried.push_back(bias);
  carried = for_loop(length, carried, [&](Value position, Values now) {
    const Value from_state = multiply(convert(now[0], weight.dtype()), transpose(now[5], {1, 0}), 2, 2,
                                      bias.defined() ? now[6] : Value());
    const Cell::Step step = Cell::forward(kind, split(row_of(now[4], position), kind.gates),
                                          split(from_state, kind.gates), widen(now[0]), now[1]);
    now[0] = convert(step.state, state.dtype());
    now[1] = step.cell;
    now[2] = with_row(now[2], position, now[0]);
    now[3] = with_row(now[3], position, concatenate(step.saved, 1));
    return now;
  });
  return {carried[2], convert(carried[1], cell.dtype()), carried[3]};
}
LOWER_AS("lazuli::recurrence", recurrence, Strides::kContiguous, Matmuls::kSome);

// Of the gates' shares from the input and from the state, which differ only in a GRU, and of the first state
// and cell.
Values recurrence_backward(const std::string& name, Value of_states, Value of_cell, Value saved,
                           Value weight) {
  const RecurrentKind kind = RecurrentKind::named(name);
  check_shapes(kind, saved, kind.saved, of_cell, weight);
  const int64_t length = saved.size(0);
  const bool gates_differ = kind.name == RecurrentKind::kGru;
  const Value zeros = full(0, {weight.dtype(), resized(saved.dims(), 2, weight.size(0))});
  Values carried{full(0, {saved.dtype(), of_cell.dims()}), widen(of_cell), of_states, saved, weight, zeros};
  if (gates_differ) carried.push_back(zeros);
  carried = for_loop(length, carried, [&](Value round, Values now) {
    const Value position = length - 1 - round;
    const Cell::Gradients step = Cell::backward(kind, split(row_of(now[3], position), kind.saved),
                                                now[0] + widen(row_of(now[2], position)), now[1]);
    const Value of_gates = convert(concatenate(step.of_state_gates, 1), weight.dtype());
    const Value through_weights = widen(multiply(of_gates, now[4], 2, 2));
    now[0] = step.of_state.defined() ? step.of_state + through_weights : through_weights;
    now[1] = step.of_cell;
    if (gates_differ) now[5] = with_row(now[5], position, concatenate(step.of_input_gates, 1));
    now.back() = with_row(now.back(), position, of_gates);
    return now;
  });
  return {carried[5], carried.back(), convert(carried[0], of_states.dtype()),
          convert(carried[1], of_cell.dtype())};
}
LOWER_AS("lazuli::recurrence_backward", recurrence_backward, Strides::kContiguous, Matmuls::kSome);

}  // namespace
}  // namespace lazuli::lower
