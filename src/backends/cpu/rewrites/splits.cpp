#include "backends/cpu/rewrites/splits.h"

#include <algorithm>

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

void Splits::note(Value x, const Sharding& sharding) {
  if (&Builder::current() != &main_) return;
  const auto axis = std::ranges::find(sharding.tiles(), partitions_) - sharding.tiles().begin();
  const bool is_plain = axis < std::ssize(sharding.tiles()) && x.size(axis) % partitions_ == 0 &&
                        std::ranges::is_sorted(sharding.devices());
  noted_[&x.node()] = is_plain ? axis : kNotSplit;
  if (sharding.is_manual() || sharding.copies() < partitions_) split_in_any_way_.insert(&x.node());
}

bool Splits::is_replicated_parameter(Value x) const {
  while (x.node().op == "stablehlo.optimization_barrier") x = x.node().operands[x.index()];
  return &Builder::current() == &main_ && x.node().op.empty() && !split_in_any_way_.contains(&x.node());
}

int64_t Splits::axis_of(Value x) {
  if (&Builder::current() != &main_) return kNotSplit;
  while (axes_.size() < main_.nodes().size()) {
    const Node& node = main_.nodes()[axes_.size()];
    Dims axes(node.types.size());
    for (size_t i = 0; i < axes.size(); ++i) axes[i] = follow(node, i);
    axes_.push_back(std::move(axes));
  }
  return known_axis(x);
}

int64_t Splits::known_axis(Value x) const {
  return axes_.at(x.node().id - main_.nodes().front().id)[x.index()];
}

// Where the operands disagree the first axis wins, since that is the batch's.
int64_t Splits::follow(const Node& node, size_t result) const {
  if (const auto noted = noted_.find(&node); noted != noted_.end()) return noted->second;
  if (node.op == "stablehlo.optimization_barrier") return known_axis(node.operands[result]);
  int64_t first = kNotSplit;
  for (const Value operand : node.operands) {
    if (known_axis(operand) == kNotSplit) continue;
    const int64_t axis = follow(node, operand.dims(), known_axis(operand), node.types[result].dims);
    if (first == kNotSplit || (axis != kNotSplit && axis < first)) first = axis;
  }
  return first;
}

int64_t Splits::follow(const Node& node, const Dims& from, int64_t axis, const Dims& to) const {
  if (node.op == "stablehlo.transpose") return std::ranges::find(node.axes, axis) - node.axes.begin();
  if (node.op == "stablehlo.broadcast_in_dim") return node.axes[axis];
  if (node.op == "stablehlo.reshape") {
    const int64_t before = product(std::span(from).first(axis));
    for (int64_t i = 0; i < std::ssize(to); ++i) {
      if (product(std::span(to).first(i)) == before && to[i] % partitions_ == 0) return i;
    }
    return kNotSplit;
  }
  const bool stays = (from.size() == to.size() || (axis == 0 && !to.empty())) && from[axis] == to[axis];
  return stays ? axis : kNotSplit;
}

}  // namespace lazuli::cpu
