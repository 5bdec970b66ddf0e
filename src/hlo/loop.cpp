#include "hlo/loop.h"

#include <utility>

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

}  // namespace lazuli::hlo
