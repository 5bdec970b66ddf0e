// One position of an RNN, a GRU or an LSTM, and its gradient. They are written for any kind of array, since a
// replay runs them on tensors. `Math` has the functions that are not operators.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace lazuli::lower {

struct RecurrentKind {
  enum Name : uint8_t { kTanh, kRelu, kGru, kLstm };

  static RecurrentKind named(std::string_view name) {
    if (name == "lstm") return {kLstm, 4, 6};
    if (name == "gru") return {kGru, 3, 5};
    require(name == "rnn_tanh" || name == "rnn_relu", "there is no recurrent layer '{}'", name);
    return {name == "rnn_tanh" ? kTanh : kRelu, 1, 1};
  }

  Name name;
  int64_t gates, saved;  // How many arrays as wide as the state.
};

template <typename Math, typename Array = typename Math::Array>
struct RecurrentCell {
  using Arrays = std::vector<Array>;

  // Only an LSTM uses its cell.
  struct Step {
    Array state, cell;
    Arrays saved;
  };

  // What reaches the state before, beside what goes through the weights, may be undefined.
  struct Gradients {
    Arrays of_input_gates, of_state_gates;
    Array of_state, of_cell;
  };

  // `x` and `h` are the gates' shares from the input and from the state.
  static Step forward(RecurrentKind kind, const Arrays& x, const Arrays& h, const Array& state,
                      const Array& cell) {
    if (kind.name == RecurrentKind::kLstm) {
      const Array in = Math::sigmoid(x[0] + h[0]), keep = Math::sigmoid(x[1] + h[1]);
      const Array fresh = Math::tanh(x[2] + h[2]), out = Math::sigmoid(x[3] + h[3]);
      const Array next = keep * cell + in * fresh, squashed = Math::tanh(next);
      return {out * squashed, next, {in, keep, fresh, out, cell, squashed}};
    }
    if (kind.name == RecurrentKind::kGru) {
      const Array reset = Math::sigmoid(x[0] + h[0]), keep = Math::sigmoid(x[1] + h[1]);
      const Array fresh = Math::tanh(x[2] + reset * h[2]);
      return {(state - fresh) * keep + fresh, cell, {reset, keep, fresh, h[2], state}};
    }
    const Array next = kind.name == RecurrentKind::kTanh ? Math::tanh(x[0] + h[0]) : Math::relu(x[0] + h[0]);
    return {next, cell, {next}};
  }

  static Gradients backward(RecurrentKind kind, const Arrays& saved, const Array& of_state,
                            const Array& of_cell) {
    const auto through_sigmoid = [](const Array& grad, const Array& y) { return grad * ((1 - y) * y); };
    const auto through_tanh = [](const Array& grad, const Array& y) { return grad * (1 - y * y); };
    if (kind.name == RecurrentKind::kLstm) {
      const Array &in = saved[0], &keep = saved[1], &fresh = saved[2], &out = saved[3], &cell = saved[4],
                  &squashed = saved[5];
      const Array of_next = of_cell + through_tanh(of_state * out, squashed);
      const Arrays of_gates{through_sigmoid(of_next * fresh, in), through_sigmoid(of_next * cell, keep),
                            through_tanh(of_next * in, fresh), through_sigmoid(of_state * squashed, out)};
      return {of_gates, of_gates, {}, of_next * keep};
    }
    if (kind.name == RecurrentKind::kGru) {
      const Array &reset = saved[0], &keep = saved[1], &fresh = saved[2], &from_state = saved[3],
                  &state = saved[4];
      const Array of_fresh = through_tanh(of_state * (1 - keep), fresh);
      const Array of_reset = through_sigmoid(of_fresh * from_state, reset),
                  of_keep = through_sigmoid(of_state * (state - fresh), keep);
      return {{of_reset, of_keep, of_fresh}, {of_reset, of_keep, of_fresh * reset}, of_state * keep, of_cell};
    }
    const Array of_gate = kind.name == RecurrentKind::kTanh ? through_tanh(of_state, saved[0])
                                                            : Math::through_relu(of_state, saved[0]);
    return {{of_gate}, {of_gate}, {}, of_cell};
  }
};

}  // namespace lazuli::lower
