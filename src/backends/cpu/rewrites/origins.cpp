#include "backends/cpu/rewrites/origins.h"

#include <algorithm>
#include <cmath>

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

bool keeps_numbers(DType from, DType to, bool may_round) {
  if (from == DType::kInt8) return to == DType::kInt32 || to == DType::kBFloat16 || to == DType::kFloat32;
  if (from == DType::kBFloat16) return to == DType::kFloat32;
  return may_round && from == DType::kFloat32 && to == DType::kBFloat16;
}

// select(x == x, x, ...) as hlo/exactness.h has it, with NaN for the rest.
bool only_hides(const Node& node) {
  const Node &condition = node.operands[0].node(), &rest = node.operands[2].node();
  const auto is_x = [&](Value each) { return each.same_as(node.operands[1]); };
  if (condition.op != "stablehlo.compare" || !std::ranges::all_of(condition.operands, is_x) ||
      rest.op != "stablehlo.broadcast_in_dim")
    return false;
  const auto& number = elements_of(rest.operands[0], /*may_round=*/true).node().constant;
  return condition.attributes.find(" EQ>") != std::string::npos && number && std::isnan(to_double(*number));
}

bool keeps_order(const Node& node) {
  Dims axes = node.axes;
  const Dims& dims = node.operands[0].dims();
  if (node.op == "stablehlo.broadcast_in_dim")
    return node.types[0].numel() == product(dims) && std::ranges::is_sorted(axes);
  std::erase_if(axes, [&](int64_t axis) { return dims[axis] == 1; });
  return std::ranges::is_sorted(axes);
}

}  // namespace

Value elements_of(Value x, bool may_round) {
  const Node& node = x.node();
  if (node.op == "stablehlo.select") return only_hides(node) ? elements_of(node.operands[1], may_round) : x;
  const bool passes =
      node.op == "stablehlo.reshape" ||
      (node.op == "stablehlo.convert" && keeps_numbers(node.operands[0].dtype(), x.dtype(), may_round)) ||
      ((node.op == "stablehlo.transpose" || node.op == "stablehlo.broadcast_in_dim") && keeps_order(node));
  return passes ? elements_of(node.operands[0], may_round) : x;
}

std::optional<Repetition> repetition_in(Value x) {
  x = elements_of(x);
  const Node& node = x.node();
  if (node.op != "stablehlo.broadcast_in_dim" || !std::ranges::is_sorted(node.axes)) return std::nullopt;
  Dims own(x.rank(), 1);
  for (size_t i = 0; i < node.axes.size(); ++i) own[node.axes[i]] = node.operands[0].dims()[i];
  Repetition found{node.operands[0], 1, 1, 1};
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (own[axis] == x.size(axis)) {
      (found.count == 1 ? found.outer : found.inner) *= own[axis];
    } else if (found.inner == 1) {
      found.count *= x.size(axis);
    } else {
      return std::nullopt;
    }
  }
  return found;
}

}  // namespace lazuli::cpu
