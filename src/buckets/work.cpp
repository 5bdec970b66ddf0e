#include "buckets/work.h"

#include <set>

#include "hlo/sketching.h"

namespace lazuli::buckets {

void Work::add(const tape::Op& op) {
  for (const auto* types : {&op.operand_types, &op.result_types}) {
    for (const hlo::Type& type : *types) {
      bytes += static_cast<double>(type.bytes());
      true_bytes += static_cast<double>(type.bytes());
    }
  }
}

void Work::add(const Sketch& sketch, std::span<const tape::Form> forms) {
  const auto add_product = [&](double unit, std::span<const int64_t> axes, double& padded, double& real) {
    double with = unit, without = unit;
    for (const int64_t axis : axes) {
      with *= static_cast<double>(capacity_of(forms[axis]));
      without *= static_cast<double>(sketch.sizes[axis]);
    }
    padded += with;
    real += without;
  };
  for (const hlo::Values* values : {&sketch.operands, &sketch.results}) {
    for (const hlo::Value x : *values)
      add_product(static_cast<double>(byte_width(x.dtype())), sketch.axes_of(x), bytes, true_bytes);
  }
  for (const hlo::Node* const node : sketch.steps) {
    if (!node->rule || !node->rule->contracts) continue;
    // Each label counts once, and so do the first operand's whole axes.
    std::set<int64_t> counted;
    hlo::Dims axes;
    for (size_t i = 0; i < node->operands.size(); ++i) {
      const hlo::Dims& labels = node->rule->operands[node->axes[i]];
      for (size_t j = 0; const int64_t axis : sketch.axes_of(node->operands[i])) {
        const int64_t label = labels[j++];
        if (label == hlo::AxisRule::kWhole ? i == 0 : counted.insert(label).second) axes.push_back(axis);
      }
    }
    add_product(2, axes, flops, true_flops);
  }
}

}  // namespace lazuli::buckets
