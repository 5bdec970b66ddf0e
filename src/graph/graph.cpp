#include "graph/graph.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "graph/barrier.h"
#include "hlo/elementwise.h"
#include "hlo/printer.h"
#include "hlo/shape.h"

namespace lazuli::graph {
namespace {

using hlo::DType;
using hlo::Value;
using hlo::Values;

// A datum of the tape, by one of the tape's own references to it.
struct Held {
  const DatumRef* datum;
  const hlo::Type* type;

  Datum* get() const { return datum->get(); }
  bool only_by_tape() const { return datum->use_count() == get()->uses; }
};

Hash hash_of(const hlo::Type& type) {
  return Hasher().add(static_cast<uint64_t>(type.dtype)).add(type.dims).finish();
}

std::vector<int32_t> choose_donations(const std::vector<Held>& inputs, const std::vector<Held>& outputs) {
  std::vector<int32_t> donations(inputs.size(), Graph::kKept);
  std::unordered_map<uint64_t, size_t> donors;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].only_by_tape() && inputs[i].get()->lineage != 0)
      donors.emplace(inputs[i].get()->lineage, i);
  }
  std::unordered_set<Hash, HashOfHash> unserved;
  for (int32_t i = 0; i < std::ssize(outputs); ++i) {
    const auto donor = donors.find(outputs[i].get()->lineage);
    if (donor != donors.end() && *inputs[donor->second].type == *outputs[i].type) {
      donations[donor->second] = i;
      donors.erase(donor);
    } else {
      unserved.insert(hash_of(*outputs[i].type));
    }
  }
  // An offer that no output can take is not made, since it would only change the key.
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (donations[i] == Graph::kKept && inputs[i].only_by_tape() &&
        unserved.contains(hash_of(*inputs[i].type))) {
      donations[i] = Graph::kDonatedToAnyOutput;
    }
  }
  return donations;
}

std::string donation_attribute(int32_t donation) {
  if (donation == Graph::kKept) return {};
  if (donation == Graph::kDonatedToAnyOutput) return "jax.buffer_donor = true";
  return fmt::format("tf.aliasing_output = {} : i32", donation);
}

// When a parameter is the right side of a product, the CPU plugin packs it once, and packs it again only if
// its address changes. A weight that is updated in place would go stale. A barrier hides that it is a
// parameter, and costs nothing. Every matrix gets one, since XLA's simplifications may bring any of them to a
// product.
Value declare_input(const hlo::Type& type, hlo::Builder& builder) {
  const Value parameter = builder.parameter(type);
  if (!is_float(type.dtype) || type.rank() < 2) return parameter;
  return hlo::emit("stablehlo.optimization_barrier", {parameter}, type);
}

// The graph's values in order of number, with the inputs made parameters and the results still undefined.
Values declare_inputs(const Graph& graph, hlo::Builder& builder) {
  Values values;
  auto operand = graph.operands.begin();
  for (const auto& op : graph.ops) {
    for (const hlo::Type& type : op->operand_types) {
      if (*operand++ == std::ssize(values)) values.push_back(declare_input(type, builder));
    }
    values.resize(values.size() + op->result_types.size());
  }
  return values;
}

// The parameter that holds the scalars, from which the ops take theirs in turn.
class Scalars {
 public:
  Scalars(const Graph& graph, hlo::Builder& builder) {
    int64_t count = 0;
    for (const auto& op : graph.ops) count += static_cast<int64_t>(op->scalar_count);
    if (count != 0) packed_ = builder.parameter({DType::kInt64, {count}});
  }

  // They all pass through each barrier. Random numbers depend on nothing else, so XLA would otherwise draw
  // those of the whole step at its start, and hold them.
  Values lower(const Op& op, Values operands) {
    if (packed_.defined() && is_barrier(op)) {
      operands.push_back(packed_);
      Values results = op.lower(operands, {});
      packed_ = results.back();
      results.pop_back();
      return results;
    }
    Values taken;
    for (; taken.size() < op.scalar_count; ++next_)
      taken.push_back(reshape(slice_axis(packed_, 0, next_, next_ + 1), {}));
    return op.lower(operands, taken);
  }

 private:
  Value packed_;
  int64_t next_ = 0;
};

Value first_fault(const std::vector<hlo::Fault>& faults) {
  Value code = hlo::constant(int64_t{0}, DType::kInt32);
  for (size_t i = faults.size(); i > 0; --i) code = select(faults[i - 1].happened, i, code);
  return code;
}

int64_t highest_reduced_rank(const hlo::Builder& builder) {
  int64_t highest = 0;
  std::unordered_map<const hlo::Node*, int64_t> behind;
  for (const hlo::Node& node : builder.nodes()) {
    int64_t rank = 0;
    for (const Value operand : node.operands)
      rank = std::max({rank, operand.rank(), behind[&operand.node()]});
    if (node.op == "stablehlo.reduce") {
      highest = std::max(highest, rank);
    } else if (node.op != "stablehlo.convolution" && node.op != "stablehlo.dot_general") {
      behind[&node] = rank;
    }
  }
  return highest;
}

}  // namespace

Hash Graph::key() const {
  Hasher hasher;
  hasher.add(static_cast<uint64_t>(precision)).add(ops.size());
  for (const auto& op : ops) hasher.add(op->fingerprint);
  for (const auto* numbers : {&operands, &outputs, &donations}) {
    hasher.add(numbers->size());
    for (const int32_t number : *numbers) hasher.add(number);
  }
  return hasher.finish();
}

BoundGraph bind(const Tape& tape) {
  BoundGraph bound;
  Graph& graph = bound.graph;
  std::vector<Held> inputs, results;
  int32_t next_number = 0;
  graph.ops.reserve(tape.records().size());
  for (const Record& record : tape.records()) {
    graph.ops.push_back(record.op);
    for (size_t i = 0; const DatumRef& operand : tape.operands(record)) {
      if (operand->uses++ == 0) {
        operand->number = next_number++;
        inputs.push_back({&operand, &record.op->operand_types[i]});
      }
      graph.operands.push_back(operand->number);
      ++i;
    }
    for (size_t i = 0; const DatumRef& result : tape.results(record)) {
      result->number = next_number++;
      result->uses = 1;
      results.push_back({&result, &record.op->result_types[i++]});
    }
  }
  std::vector<Held> outputs;
  for (const Held& result : results) {
    if (result.only_by_tape()) continue;
    outputs.push_back(result);
    graph.outputs.push_back(result.get()->number);
    bound.outputs.push_back(result.get());
  }
  graph.donations = choose_donations(inputs, outputs);
  for (const Held& input : inputs) bound.inputs.push_back(input.get());
  for (const auto* list : {&inputs, &results}) {
    for (const Held& held : *list) held.get()->uses = 0;
  }
  return bound;
}

Graph graph_of(const std::shared_ptr<const Op>& op) {
  Graph graph{.ops = {op}, .donations = std::vector(op->operand_types.size(), Graph::kKept)};
  int32_t number = 0;
  while (graph.operands.size() < op->operand_types.size()) graph.operands.push_back(number++);
  while (graph.outputs.size() < op->result_types.size()) graph.outputs.push_back(number++);
  return graph;
}

Module lower(const Graph& graph) {
  const hlo::PrecisionScope precision(graph.precision);
  hlo::Builder builder;
  Values values = declare_inputs(graph, builder);
  Scalars scalars(graph, builder);

  Module module;
  auto next_operand = graph.operands.begin();
  auto next_result = values.begin();
  for (const auto& op : graph.ops) {
    Values operands(op->operand_types.size());
    for (Value& operand : operands) operand = values[*next_operand++];
    for (const Value result : scalars.lower(*op, std::move(operands))) {
      next_result = std::find_if(next_result, values.end(), [](Value value) { return !value.defined(); });
      *next_result = result;
    }
    for (size_t i = module.faults.size(); i < builder.faults().size(); ++i) {
      const hlo::Fault& fault = builder.faults()[i];
      module.faults.emplace_back(fault.kind, fmt::format("{}: {}", op->name, fault.message));
    }
  }

  Values results;
  for (const int32_t output : graph.outputs) results.push_back(values[output]);
  if (!module.faults.empty()) results.push_back(first_fault(builder.faults()));
  for (const Value result : results) module.result_bytes.push_back(result.type().bytes());
  std::vector<std::string> attributes(graph.donations.size());
  std::ranges::transform(graph.donations, attributes.begin(), donation_attribute);
  module.highest_reduced_rank = highest_reduced_rank(builder);
  module.text = print_module(builder, results, attributes);
  return module;
}

}  // namespace lazuli::graph
