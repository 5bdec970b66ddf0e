#include "runtime/graph_traits.h"

#include <algorithm>

namespace lazuli::runtime {

using tape::Graph;
using Role = tape::Op::Role;

bool needs_compiler(const tape::Op& op) { return op.role == Role::kCollective || op.role == Role::kCall; }

bool is_small(const Graph& graph) {
  constexpr size_t kMostOps = 64;
  constexpr double kMostFetchedBytes = 16 << 20, kMostBytes = 64 << 20;
  double fetched = 0, made = 0;
  for (const Graph::Input& input : graph.inputs) fetched += static_cast<double>(input.type.bytes());
  for (const hlo::Type* const type : graph.result_types()) made += static_cast<double>(type->bytes());
  const auto is_plain = [](const tape::OpRef& op) {
    return op->role == Role::kOperator || op->role == Role::kAccess;
  };
  // One without inputs initializes a model, and has an op or two for each parameter.
  return (graph.ops.size() <= kMostOps || graph.inputs.empty()) && graph.partitions == 1 &&
         fetched <= kMostFetchedBytes && fetched + made <= kMostBytes &&
         std::ranges::all_of(graph.ops, is_plain) &&
         std::ranges::none_of(graph.inputs, &Graph::Input::is_offloaded);
}

bool initializes_tensors(const Graph& graph) {
  constexpr int kFewestDraws = 4;
  return graph.inputs.empty() && std::ranges::count_if(graph.ops, [](const tape::OpRef& op) {
                                   return !op->seeds.empty();
                                 }) >= kFewestDraws;
}

// Each device's own part of a manual value has a size of its own.
bool can_be_padded(const Graph& graph) {
  const auto is_manual = [](const Graph::Input& input) {
    return input.sharding && input.sharding->is_manual();
  };
  const auto leaves_partitioner = [](const tape::OpRef& op) {
    return op->role == Role::kSharding && !op->takes_any_sizes;
  };
  return std::ranges::none_of(graph.inputs, is_manual) && std::ranges::none_of(graph.ops, leaves_partitioner);
}

std::vector<buckets::Hint> hints_in(const tape::Tape& tape, const tape::BoundGraph& bound) {
  std::vector<buckets::Hint> hints;
  const auto take = [&](const tape::Datum& datum, int32_t value) {
    if (datum.padding) hints.push_back({value, datum.padding});
    for (const tape::Buckets& marked : datum.buckets) hints.push_back({value, nullptr, marked});
  };
  for (int32_t i = 0; i < std::ssize(bound.inputs); ++i) take(*bound.inputs[i], ~i);
  int32_t next = 0;
  for (const tape::Record& record : tape.records()) {
    for (const tape::DatumRef& result : tape.results(record)) take(*result, next++);
  }
  return hints;
}

std::vector<std::pair<int64_t, int32_t>> sources_of(const tape::BoundGraph& bound) {
  std::vector<std::pair<int64_t, int32_t>> sources;
  sources.reserve(bound.inputs.size());
  for (const tape::Datum* const input : bound.inputs) sources.emplace_back(input->execution, input->output);
  return sources;
}

}  // namespace lazuli::runtime
