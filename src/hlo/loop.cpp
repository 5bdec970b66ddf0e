#include "hlo/loop.h"

#include <utility>

#include "hlo/elementwise.h"
#include "hlo/printer.h"

namespace lazuli::hlo {

Values while_loop(const Values& state, const std::function<Value(const Values&)>& goes_on, const Body& step) {
  Node node{.op = "stablehlo.while", .operands = state, .types = types_of(state)};
  const auto region_of = [&](const Body& body) {
    Builder builder;
    for (const Type& type : node.types) builder.parameter(type);
    return print_region(builder, body(builder.parameters()));
  };
  node.regions = {region_of([&](const Values& now) { return Values{goes_on(now)}; }), region_of(step)};
  return results_of(Builder::current().add(std::move(node)));
}

Values for_loop(Value count, Values state, const std::function<Values(Value round, const Values&)>& step) {
  const Value zero = constant(int64_t{0}, DType::kInt32);
  if (count.is(0)) return state;
  if (count.is(1)) return step(zero, state);
  // A bound that stays a constant lets XLA count the rounds, so that a GPU need not report back after each.
  const std::optional<Number> known = count.node().constant;
  state.insert(state.begin(), {zero, convert(count, DType::kInt32)});
  state = while_loop(
      state, [&](const Values& now) { return now[0] < (known ? Value(*known) : now[1]); },
      [&](const Values& now) {
        Values next = step(now[0], {now.begin() + 2, now.end()});
        next.insert(next.begin(), {now[0] + 1, now[1]});
        return next;
      });
  return {state.begin() + 2, state.end()};
}

}  // namespace lazuli::hlo
