#include "hlo/stages.h"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <utility>

namespace lazuli::hlo {
namespace {

// Nothing is fused across a cut, so stages are as long as they can be before the square shows.
constexpr size_t kLongestStage = 4000;

// Ordered as they were made, so that the text is the same every time.
using ValueSet = std::map<std::pair<int64_t, int>, Value>;

void insert(ValueSet& values, Value x) { values.try_emplace({x.node().id, x.index()}, x); }

Values take_from(ValueSet& values, int64_t first_id) {
  Values taken;
  const auto first = values.lower_bound({first_id, 0});
  for (auto entry = first; entry != values.end(); ++entry) {
    if (!entry->second.node().op.empty()) taken.push_back(entry->second);
  }
  values.erase(first, values.end());
  return taken;
}

// It costs nothing where it is used, and would have to be stored to cross a cut.
bool is_repeated(const Node& node) {
  static constexpr auto kOps =
      std::to_array<std::string_view>({"stablehlo.constant", "stablehlo.iota", "stablehlo.broadcast_in_dim",
                                       "stablehlo.reshape", "stablehlo.transpose"});
  return std::ranges::find(kOps, node.op) != kOps.end();
}

// The stage that makes these results from the nodes with `first_id` or a later one.
Stage stage_of(Values results, int64_t first_id) {
  ValueSet arguments;
  std::map<int64_t, const Node*> nodes;
  Values open = results;
  while (!open.empty()) {
    const Value x = open.back();
    open.pop_back();
    const Node& node = x.node();
    if (node.op.empty() || (node.id < first_id && !is_repeated(node))) {
      insert(arguments, x);
    } else if (nodes.try_emplace(node.id, &node).second) {
      open.insert(open.end(), node.operands.begin(), node.operands.end());
    }
  }
  Stage stage{.results = std::move(results)};
  std::ranges::copy(std::views::values(arguments), std::back_inserter(stage.arguments));
  std::ranges::copy(std::views::values(nodes), std::back_inserter(stage.nodes));
  return stage;
}

}  // namespace

std::vector<Stage> cut_into_stages(std::span<const Node* const> nodes, const Values& results) {
  if (nodes.size() <= kLongestStage) return {};
  const size_t count = (nodes.size() + kLongestStage - 1) / kLongestStage;
  ValueSet wanted;
  for (const Value result : results) insert(wanted, result);
  std::vector<Stage> stages;
  for (size_t i = count; i-- > 0;) {
    const int64_t first_id = nodes[i * nodes.size() / count]->id;
    Stage stage = stage_of(take_from(wanted, first_id), first_id);
    for (const Value argument : stage.arguments) insert(wanted, argument);
    if (!stage.results.empty()) stages.push_back(std::move(stage));
  }
  std::ranges::reverse(stages);
  return stages;
}

}  // namespace lazuli::hlo
