#include "hlo/move_order.h"

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "hlo/host_memory.h"
#include "hlo/module.h"
#include "hlo/printer.h"

namespace lazuli::hlo {
namespace {

using Nodes = std::vector<const Node*>;

// One operand of a node is not to be read until these exist.
struct Wait {
  size_t operand = 0;
  Values until;
};
using Waits = std::unordered_map<const Node*, Wait>;

// Its result is stored in any case, so a barrier on it undoes no fusion.
bool is_kernel(const Node& node) {
  static constexpr auto kOps =
      std::to_array<std::string_view>({"stablehlo.dot_general", "stablehlo.convolution", "stablehlo.while",
                                       "stablehlo.custom_call", "func.call", "chlo.ragged_dot"});
  // Under `shard_map` each operator has a computation of its own.
  if (node.op == "sdy.manual_computation")
    return std::ranges::any_of(
        kOps, [&](std::string_view op) { return node.regions[0].find(op) != std::string::npos; });
  return std::ranges::count(kOps, node.op) > 0 && !node.types.empty() && !is_store(node) && !is_fetch(node);
}

// Work on a value that is being stored goes on only when the stores before that one have ended.
void hasten_stores(const Nodes& nodes, Waits& waits) {
  Values stores;
  size_t awaited = 0;
  std::map<std::pair<const Node*, int>, size_t> store_of;
  for (const Node* const node : nodes) {
    if (is_store(*node)) {
      for (Value x = node->operands[0];; x = x.node().operands[0]) {
        store_of.try_emplace({&x.node(), x.index()}, stores.size());
        if (x.node().op != "stablehlo.reshape" && x.node().op != "stablehlo.transpose") break;
      }
      stores.emplace_back(node, 0);
      continue;
    }
    for (size_t i = 0; i < node->operands.size() && !waits.contains(node); ++i) {
      const auto found = store_of.find({&node->operands[i].node(), node->operands[i].index()});
      if (found == store_of.end() || found->second <= awaited) continue;
      const auto earlier = std::span(stores).subspan(awaited, found->second - awaited);
      waits[node] = {i, {earlier.begin(), earlier.end()}};
      awaited = found->second;
    }
  }
}

// Fetches come in bursts, with kernels between. A burst overlaps the kernels right before it, and waits for
// the last of those before the previous burst: for a linear layer, both its gradients.
void delay_fetches(const Nodes& nodes, Waits& waits) {
  constexpr size_t kAwaitedKernels = 2;
  Values awaited, overlapped, latest;
  for (const Node* const node : nodes) {
    if (is_kernel(*node)) {
      if (latest.size() == kAwaitedKernels) latest.erase(latest.begin());
      latest.emplace_back(node, 0);
    }
    if (!is_fetch(*node)) continue;
    if (!latest.empty()) {
      awaited = overlapped.empty() ? latest : overlapped;
      overlapped = std::exchange(latest, {});
    }
    if (!awaited.empty()) waits[node].until = awaited;
  }
}

// Calls `visit` on each node that `root` needs and that is not yet in `seen`, after those that it needs
// itself.
void walk(const Node* root, const Waits& waits, std::unordered_set<const Node*>& seen, const auto& visit) {
  std::vector<std::pair<const Node*, bool>> stack{{root, false}};  // With whether its needs are done.
  while (!stack.empty()) {
    const auto [node, is_ready] = stack.back();
    stack.pop_back();
    if (is_ready) visit(*node);
    if (is_ready || node->op.empty() || !seen.insert(node).second) continue;
    stack.emplace_back(node, true);
    for (const Value x : node->operands) stack.emplace_back(&x.node(), false);
    if (const auto wait = waits.find(node); wait != waits.end()) {
      for (const Value x : wait->second.until) stack.emplace_back(&x.node(), false);
    }
  }
}

// An optimizer fetches all of its state before it stores any. So the fetches that each store is the first to
// need make a turn, and a turn begins when all that came of an earlier one is done.
void take_turns(const Nodes& nodes, const Values& results, Waits& waits) {
  constexpr size_t kTurnsAtOnce = 4;  // Adam's two states, for two parameters.
  std::vector<Nodes> turns;
  std::unordered_map<const Node*, size_t> last_turn;  // Counted from 1, of all that the node needs.
  std::unordered_set<const Node*> seen;
  const auto note = [&](const Node& node) {
    size_t& turn = last_turn[&node];
    for (const Value x : node.operands) turn = std::max(turn, last_turn[&x.node()]);
    if (const auto wait = waits.find(&node); wait != waits.end()) {
      for (const Value x : wait->second.until) turn = std::max(turn, last_turn[&x.node()]);
    }
  };
  Values ends;
  for (const Node* const store : nodes) {
    if (!is_store(*store)) continue;
    Nodes fetches;
    walk(store, waits, seen, [&](const Node& node) {
      if (is_fetch(node)) last_turn[fetches.emplace_back(&node)] = turns.size() + 1;
      note(node);
    });
    if (!fetches.empty()) turns.push_back(std::move(fetches));
    ends.emplace_back(store, 0);
  }
  for (const Value result : results) {
    walk(&result.node(), waits, seen, note);
    if (!is_store(result.node())) ends.push_back(result);
  }
  for (const Value end : ends) {
    const size_t turn = last_turn[&end.node()];
    if (turn == 0 || turn + kTurnsAtOnce > turns.size()) continue;
    for (const Node* const fetch : turns[turn - 1 + kTurnsAtOnce]) waits[fetch].until.push_back(end);
  }
}

FunctionBody with_barriers(const Nodes& nodes, const Values& results, const Waits& waits) {
  FunctionBody body;
  Module& module = Module::current();
  // The order is new, and a node must not have the name of one in a later node's region.
  constexpr int kBitsOfPosition = 32;
  const int64_t first_id = (module.new_group() + 1) << kBitsOfPosition;
  std::unordered_map<const Node*, const Node*> copies;
  const auto copied = [&](Values values) {
    for (Value& x : values) {
      if (!x.node().op.empty()) x = Value(copies.at(&x.node()), x.index());
    }
    return values;
  };
  const auto add = [&](Node node) {
    node.id = first_id + std::ssize(body.nodes);
    return body.nodes.emplace_back(&body.own_nodes.emplace_back(std::move(node)));
  };
  std::unordered_set<const Node*> seen;
  for (const Node* const next : nodes) {
    walk(next, waits, seen, [&](const Node& node) {
      Node copy = node;
      copy.operands = copied(node.operands);
      if (const auto wait = waits.find(&node); wait != waits.end()) {
        Value& operand = copy.operands[wait->second.operand];
        Values held = copied(wait->second.until);
        held.insert(held.begin(), operand);
        operand = Value(add({"stablehlo.optimization_barrier", held, types_of(held)}), 0);
      }
      copies[&node] = add(std::move(copy));
    });
  }
  body.results = copied(results);
  return body;
}

}  // namespace

FunctionBody with_moves_in_order(Nodes nodes, Values results) {
  if (std::ranges::none_of(nodes, [](const Node* node) { return is_store(*node) || is_fetch(*node); }))
    return {std::move(nodes), std::move(results)};
  Waits waits;
  hasten_stores(nodes, waits);
  delay_fetches(nodes, waits);
  take_turns(nodes, results, waits);
  return with_barriers(nodes, results, waits);
}

}  // namespace lazuli::hlo
