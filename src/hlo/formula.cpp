#include "hlo/formula.h"

#include <algorithm>
#include <array>

#include "hlo/elementwise.h"
#include "hlo/partitioning.h"
#include "hlo/shape.h"

namespace lazuli::hlo {
namespace {

bool is_elementwise(const Node& node) {
  static constexpr auto kOps = std::to_array<std::string_view>(
      {"abs", "add", "and", "compare", "convert", "divide", "floor", "maximum", "minimum", "multiply",
       "negate", "not", "or", "remainder", "select", "subtract", "xor"});
  constexpr std::string_view kDialect = "stablehlo.";
  return node.op.starts_with(kDialect) && std::ranges::count(kOps, node.op.substr(kDialect.size())) > 0;
}

Dims long_axes(Value x) {
  Dims axes = range(0, x.rank());
  std::erase_if(axes, [&](int64_t axis) { return x.size(axis) == 1; });
  return axes;
}

// For an operation that only arranges its operand, the result's axis for each of the operand's long ones.
std::optional<Dims> places_in(Value x) {
  const Node& node = x.node();
  if (node.op == "stablehlo.broadcast_in_dim") return pick(node.axes, long_axes(node.operands[0]));
  if (node.op == "stablehlo.transpose")
    return pick(inverse_permutation(node.axes), long_axes(node.operands[0]));
  const bool only_adds_ones =
      node.op == "stablehlo.reshape" &&
      pick(x.dims(), long_axes(x)) == pick(node.operands[0].dims(), long_axes(node.operands[0]));
  return only_adds_ones ? std::optional(long_axes(x)) : std::nullopt;
}

}  // namespace

Formula::Formula(Value x, int64_t fewest_elements) : whole_(x) {
  int64_t steps_left = 128;
  if (!take_apart(x, fewest_elements, steps_left)) originals_ = {x};
  ingredients = originals_;
}

bool Formula::take_apart(Value x, int64_t fewest_elements, int64_t& steps_left) {
  const Node& node = x.node();
  if (--steps_left < 0) return false;
  if (x.numel() >= fewest_elements && !node.op.empty()) {
    return (node.op == "stablehlo.iota" || is_elementwise(node) || places_in(x)) &&
           std::ranges::all_of(node.operands,
                               [&](Value each) { return take_apart(each, fewest_elements, steps_left); });
  }
  // A large parameter that is split over devices would be gathered for each part.
  if (x.numel() >= fewest_elements && restricts_splits()) return false;
  if (std::ranges::none_of(originals_, [&](Value each) { return each.same_as(x); })) originals_.push_back(x);
  return true;
}

Value Formula::part(const Values& starts, const Dims& sizes) const { return part_of(whole_, starts, sizes); }

Value Formula::part_of(Value x, const Values& starts, const Dims& sizes) const {
  const Node& node = x.node();
  const auto given = std::ranges::find_if(originals_, [&](Value each) { return each.same_as(x); });
  if (given != originals_.end()) {
    const Value ingredient = ingredients[given - originals_.begin()];
    Values all = starts;
    std::ranges::replace_if(all, std::not_fn(&Value::defined), constant(int64_t{0}, DType::kInt32));
    return sizes == x.dims() ? ingredient : dynamic_slice(ingredient, all, sizes);
  }
  if (node.op == "stablehlo.iota") {
    const Value inside = iota({DType::kInt32, sizes}, node.axes[0]), start = starts[node.axes[0]];
    return convert(start.defined() ? inside + start : inside, x.dtype());
  }
  if (const std::optional<Dims> places = places_in(x)) {
    const Value operand = node.operands[0];
    Values own_starts(operand.rank());
    Dims own_sizes(operand.rank(), 1);
    for (size_t i = 0; const int64_t axis : long_axes(operand)) {
      own_starts[axis] = starts[(*places)[i]];
      own_sizes[axis] = sizes[(*places)[i++]];
    }
    return broadcast_in_dim(reshape(part_of(operand, own_starts, own_sizes), pick(sizes, *places)), sizes,
                            *places);
  }
  Values operands;
  for (const Value each : node.operands) operands.push_back(part_of(each, starts, sizes));
  return emit(node.op, operands, {x.dtype(), sizes}, node.attributes);
}

}  // namespace lazuli::hlo
