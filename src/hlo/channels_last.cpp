#include "hlo/channels_last.h"

#include <algorithm>
#include <utility>

#include "hlo/shape.h"
#include "hlo/target.h"

namespace lazuli::hlo {

bool hides_channels_last(Value x) {
  return target().needs.channels_last && x.rank() >= 4 && x.node().op == "stablehlo.transpose" &&
         x.node().axes == join({0, x.rank() - 1}, range(1, x.rank() - 1));
}

Value to_channels_last(Value x) { return move_axis(x, 1, x.rank() - 1); }
Value from_channels_last(Value x) { return move_axis(x, x.rank() - 1, 1); }

Dims entries_to_channels_last(Dims entries) {
  if (entries.size() > 2) std::rotate(entries.begin() + 1, entries.begin() + 2, entries.end());
  return entries;
}

Dims axes_to_channels_last(Dims axes, int64_t rank) {
  for (int64_t& axis : axes) {
    if (axis > 0) axis = axis == 1 ? rank - 1 : axis - 1;
  }
  return axes;
}

Value emit_elementwise(std::string_view op, Values operands, DType dtype, std::string attributes) {
  const bool sinks = std::ranges::any_of(operands, hides_channels_last);
  if (sinks) std::ranges::transform(operands, operands.begin(), to_channels_last);
  Type type{dtype, operands[0].dims()};
  const Value result(&Builder::current().add({.op = op,
                                              .operands = std::move(operands),
                                              .types = {std::move(type)},
                                              .attributes = std::move(attributes),
                                              .is_elementwise = true}),
                     0);
  return sinks ? from_channels_last(result) : result;
}

}  // namespace lazuli::hlo
