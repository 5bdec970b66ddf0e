#include "tape/graph.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace lazuli::tape {
namespace {

// Equal for values that could take one another's memory.
Hash room_for(const hlo::Type& type, bool is_offloaded) {
  Hasher hasher;
  return add_type(hasher, type).add(static_cast<uint64_t>(is_offloaded)).finish();
}

struct Made {
  const Datum* datum;
  const hlo::Type* type;
};

// `donors` has each input's datum if nothing else holds it, and otherwise null.
void choose_donations(Graph& graph, std::vector<const Datum*> donors, const std::vector<Made>& outputs) {
  std::ranges::replace_if(
      donors, [](const Datum* donor) { return donor != nullptr && donor->is_borrowed; }, nullptr);
  std::unordered_map<uint64_t, Graph::Input*> replaced;
  for (size_t i = 0; i < donors.size(); ++i) {
    if (donors[i] != nullptr && donors[i]->lineage != 0)
      replaced.emplace(donors[i]->lineage, &graph.inputs[i]);
  }
  std::unordered_set<Hash, HashOfHash> unserved;
  for (int32_t i = 0; i < std::ssize(outputs); ++i) {
    const auto donor = replaced.find(outputs[i].datum->lineage);
    hlo::ShardingRef& sharding = graph.outputs[i].sharding;
    if (donor == replaced.end() || donor->second->type != *outputs[i].type ||
        key_of(donor->second->sharding) != key_of(sharding) ||
        donor->second->is_offloaded != outputs[i].datum->is_offloaded) {
      unserved.insert(room_for(*outputs[i].type, outputs[i].datum->is_offloaded));
      continue;
    }
    donor->second->donation = i;
    replaced.erase(donor);
    // A replicated tensor stays so when it is updated in place.
    if (graph.partitions > 1 && !sharding)
      sharding = hlo::Sharding::replicated(outputs[i].type->rank(), graph.partitions);
  }
  // An offer that no output can take is not made, since it would only change the key.
  for (size_t i = 0; i < donors.size(); ++i) {
    Graph::Input& input = graph.inputs[i];
    if (donors[i] != nullptr && input.donation == Graph::kKept &&
        unserved.contains(room_for(input.type, input.is_offloaded)))
      input.donation = Graph::kDonatedToAnyOutput;
  }
}

void add_op(Graph& graph, const Record& record) {
  graph.ops.push_back(record.op);
  if (!record.origin) return;
  graph.origins.resize(graph.ops.size());
  graph.origins.back() = record.origin;
}

void add_wiring(Hasher& hasher, const Graph& graph) {
  hasher.add(graph.operands.size()).add(graph.inputs.size()).add(graph.outputs.size());
  for (const int32_t number : graph.operands) hasher.add(number);
  for (const Graph::Input& input : graph.inputs)
    hasher.add(int64_t{2} * input.donation + (input.is_offloaded ? 1 : 0));
  for (const Graph::Output& output : graph.outputs)
    hasher.add(int64_t{2} * output.value + (output.is_offloaded ? 1 : 0));
}

std::vector<const Record*> needed_records(const Tape& tape, const Slice::Request& request) {
  std::unordered_set<const Datum*> given, needed;
  for (const TypedDatum& parameter : request.parameters) given.insert(parameter.datum.get());
  const auto need = [&](const DatumRef& datum) {
    if (!given.contains(datum.get())) needed.insert(datum.get());
  };
  for (const TypedDatum& result : request.results) need(result.datum);
  std::vector<const Record*> records;
  for (const Record& record : std::views::reverse(tape.records())) {
    if (record.position < request.start) break;
    const auto is_needed = [&](const DatumRef& result) { return needed.contains(result.get()); };
    if ((request.stop <= record.position && record.position < request.resume) ||
        std::ranges::none_of(tape.results(record), is_needed))
      continue;
    records.push_back(&record);
    std::ranges::for_each(tape.operands(record), need);
  }
  std::ranges::reverse(records);
  return records;
}

void count_uses_of_bound(const Tape& tape) {
  for (const Record& record : tape.records()) {
    for (const auto& data : {tape.operands(record), tape.results(record)}) {
      for (const DatumRef& datum : data) datum->uses += datum->uses > 0 ? 1 : 0;
    }
  }
}

void donate_as_in_a_flush(Slice& slice, const Tape& tape, std::span<const TypedDatum> results) {
  std::unordered_map<const Datum*, int64_t> uses;
  for (const Record& record : tape.records()) {
    for (const DatumRef& operand : tape.operands(record)) ++uses[operand.get()];
  }
  std::vector<const Datum*> donors;
  donors.reserve(slice.inputs.size());
  for (const DatumRef& input : slice.inputs)
    donors.push_back(input.use_count() == uses[input.get()] + 1 ? input.get() : nullptr);
  std::vector<Made> outputs;
  for (const TypedDatum& result : results) outputs.push_back({result.datum.get(), &result.type});
  choose_donations(slice.graph, donors, outputs);
}

}  // namespace

Hash Graph::key() const {
  Hasher hasher;
  hasher.add(precision ? 1 + static_cast<uint64_t>(*precision) : 0)
      .add(target.key())
      .add(partitions)
      .add(ops.size());
  for (const OpRef& op : ops) hasher.add(op->fingerprint);
  add_wiring(hasher, *this);
  for (const Input& input : inputs) add_type(hasher, input.type);
  if (partitions == 1) return hasher.finish();
  for (const Input& input : inputs) hasher.add(key_of(input.sharding));
  for (const Output& output : outputs) hasher.add(output.sharding ? 1 : 0).add(key_of(output.sharding));
  return hasher.finish();
}

Hash Graph::family() const {
  Hasher hasher;
  for (const OpRef& op : ops) hasher.add(op->name);
  add_wiring(hasher, *this);
  return hasher.finish();
}

std::vector<const hlo::Type*> Graph::result_types() const {
  std::vector<const hlo::Type*> types;
  for (const OpRef& op : ops) {
    for (const hlo::Type& type : op->result_types) types.push_back(&type);
  }
  return types;
}

std::vector<int32_t> Graph::post_order() const {
  std::vector<int32_t> makers;
  std::vector<size_t> first_operands{0};
  for (int32_t i = 0; i < std::ssize(ops); ++i) {
    makers.insert(makers.end(), ops[i]->result_types.size(), i);
    first_operands.push_back(first_operands.back() + ops[i]->operand_types.size());
  }
  const auto node_of = [&](int32_t value) { return value < 0 ? value : makers[value]; };

  std::vector<int32_t> order;
  std::unordered_set<int32_t> seen;
  std::vector<std::pair<int32_t, bool>> stack;  // With whether its operands are done.
  for (int32_t i = static_cast<int32_t>(inputs.size()) - 1; i >= 0; --i) stack.emplace_back(~i, false);
  for (const Output& output : std::views::reverse(outputs)) stack.emplace_back(node_of(output.value), false);
  while (!stack.empty()) {
    const auto [node, is_ready] = stack.back();
    stack.pop_back();
    if (is_ready) order.push_back(node);
    if (is_ready || !seen.insert(node).second) continue;
    stack.emplace_back(node, true);
    if (node < 0) continue;
    for (size_t i = first_operands[node]; i < first_operands[node + 1]; ++i)
      stack.emplace_back(node_of(operands[i]), false);
  }
  return order;
}

BoundGraph bind(const Tape& tape, int64_t partitions, std::span<const Tape* const> earlier) {
  BoundGraph bound{.graph = {.partitions = partitions}};
  Graph& graph = bound.graph;
  // Each is one of the tape's own references.
  std::vector<const DatumRef*> inputs;
  std::vector<std::pair<const DatumRef*, const hlo::Type*>> results;
  graph.ops.reserve(tape.records().size());
  for (const Record& record : tape.records()) {
    add_op(graph, record);
    for (size_t i = 0; const DatumRef& operand : tape.operands(record)) {
      if (operand->uses++ == 0) {
        operand->number = ~static_cast<int32_t>(inputs.size());
        inputs.push_back(&operand);
        graph.inputs.push_back(
            {record.op->operand_types[i], operand->sharding, Graph::kKept, operand->is_offloaded});
      }
      graph.operands.push_back(operand->number);
      ++i;
    }
    for (size_t i = 0; const DatumRef& result : tape.results(record)) {
      result->number = static_cast<int32_t>(results.size());
      result->uses = 1;
      results.emplace_back(&result, &record.op->result_types[i++]);
    }
  }
  for (const Tape* const other : earlier) count_uses_of_bound(*other);
  // Also clears the count.
  const auto is_only_on_tape = [](const DatumRef& datum) {
    return datum.use_count() == std::exchange(datum->uses, 0);
  };
  std::vector<Made> outputs;
  for (const auto& [reference, type] : results) {
    Datum* const result = reference->get();
    result->is_output = !is_only_on_tape(*reference);
    if (!result->is_output) continue;
    outputs.push_back({result, type});
    graph.outputs.push_back({result->number, result->sharding, result->is_offloaded});
    bound.outputs.push_back(result);
  }
  std::vector<const Datum*> donors;
  for (const DatumRef* const input : inputs) {
    bound.inputs.push_back(input->get());
    donors.push_back(is_only_on_tape(*input) ? input->get() : nullptr);
    bound.is_free.push_back(donors.back() != nullptr && !donors.back()->is_borrowed);
  }
  choose_donations(graph, donors, outputs);
  return bound;
}

Slice Slice::of(const Tape& tape, const Request& request) {
  Slice slice{.graph = {.partitions = request.partitions}};
  Graph& graph = slice.graph;
  std::unordered_map<const Datum*, int32_t> numbers;
  const auto add_input = [&](const DatumRef& datum, const hlo::Type& type) {
    numbers.emplace(datum.get(), ~static_cast<int32_t>(slice.inputs.size()));
    slice.inputs.push_back(datum);
    graph.inputs.push_back({type, datum->sharding, Graph::kKept, datum->is_offloaded});
  };
  const auto number_of = [&](const DatumRef& datum, const hlo::Type& type) {
    if (!numbers.contains(datum.get())) add_input(datum, type);
    return numbers.at(datum.get());
  };
  for (const auto& [datum, type] : request.parameters) add_input(datum, type);
  int32_t next_number = 0;
  for (const Record* const record : needed_records(tape, request)) {
    add_op(graph, *record);
    for (size_t i = 0; const DatumRef& operand : tape.operands(*record))
      graph.operands.push_back(number_of(operand, record->op->operand_types[i++]));
    for (const DatumRef& result : tape.results(*record)) numbers.emplace(result.get(), next_number++);
    std::ranges::copy(tape.scalars(*record), std::back_inserter(slice.scalars));
  }
  for (const auto& [datum, type] : request.results)
    graph.outputs.push_back({number_of(datum, type), datum->sharding, datum->is_offloaded});
  if (request.donates) donate_as_in_a_flush(slice, tape, request.results);
  return slice;
}

Graph graph_of(const OpRef& op, const Graph& model) {
  Graph graph{.ops = {op}, .target = model.target, .partitions = model.partitions};
  for (const hlo::Type& type : op->operand_types) {
    graph.operands.push_back(~static_cast<int32_t>(graph.inputs.size()));
    graph.inputs.push_back({type});
  }
  for (int32_t i = 0; i < std::ssize(op->result_types); ++i) graph.outputs.push_back({i});
  return graph;
}

}  // namespace lazuli::tape
