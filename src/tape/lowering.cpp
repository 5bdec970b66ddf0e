#include "tape/lowering.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "hlo/host_memory.h"
#include "hlo/module.h"
#include "hlo/partitioning.h"
#include "hlo/printer.h"
#include "hlo/scalars.h"
#include "tape/labels.h"

namespace lazuli::tape {
namespace {

using hlo::DType;
using hlo::Value;
using hlo::Values;

// Hiding a scalar's position costs a little in each run, and pays where an op comes this often. An op with
// many scalars reads them as one vector.
constexpr int kFewestRepeats = 8;
constexpr size_t kMostHiddenScalars = 4;

// Each device runs an op on its own part of a manual value. The ops that change shardings see the whole.
Values lower_on_devices(const Op& op, const Values& operands, const Values& scalars) {
  if (op.role == Op::Role::kSharding || op.passes_values_on() ||
      std::ranges::equal(operands, op.operand_types, std::not_fn(hlo::is_stacked))) {
    return op.lower(operands, scalars);
  }
  Values all = operands;
  all.insert(all.end(), scalars.begin(), scalars.end());
  std::vector<hlo::Type> types = op.operand_types;
  for (const Value scalar : scalars) types.push_back(scalar.type());
  const auto on_own = [&](const Values& own) {
    const auto end = own.begin() + std::ssize(operands);
    return op.lower({own.begin(), end}, {end, own.end()});
  };
  // A traced function may have collectives, after which equal devices differ.
  const bool may_differ = op.role == Op::Role::kCall;
  return on_each_device(all, types, on_own,
                        may_differ ? hlo::range(0, hlo::Module::current().partitions()) : hlo::Dims{});
}

// The ops take their scalars in turn, from a vector or as constants.
class Scalars {
 public:
  explicit Scalars(Value packed) : packed_(packed) {}
  explicit Scalars(std::span<const int64_t> known) : known_(known) {}

  // They all pass through each barrier. Random numbers depend on nothing else, so XLA would otherwise make
  // those of the whole step at its start, and hold them.
  Values lower(const Op& op, Values operands, bool is_repeated) {
    if (packed_.defined() && op.role == Op::Role::kBarrier) {
      operands.push_back(packed_);
      Values results = op.lower(operands, {});
      packed_ = results.back();
      results.pop_back();
      return results;
    }
    const bool hides =
        is_repeated && op.scalar_count <= kMostHiddenScalars && hlo::target().needs.scalar_positions_hidden;
    Values taken;
    for (; taken.size() < op.scalar_count; ++next_) {
      taken.push_back(packed_.defined() ? (hides ? hlo::scalar_at_hidden : hlo::scalar_at)(packed_, next_)
                                        : hlo::constant(known_[next_], DType::kInt64));
    }
    return lower_on_devices(op, operands, taken);
  }

 private:
  Value packed_;
  std::span<const int64_t> known_;
  int64_t next_ = 0;
};

std::string location_of(const Graph& graph, size_t i, bool is_main) {
  const Origin* const origin = is_main && i < graph.origins.size() ? graph.origins[i].get() : nullptr;
  const bool has_line = origin != nullptr && origin->goes_into_programs;
  const bool is_labelled = hlo::Module::current().labels_nodes;
  if (!has_line && !is_labelled) return {};
  std::string name = graph.ops[i]->qualified_name();
  if (is_labelled) name = Label{name, is_main ? std::optional(i) : std::nullopt}.text();
  if (!has_line) return hlo::quoted(name);
  if (!origin->scope.empty()) name = origin->scope + "/" + name;
  return fmt::format("{}({}:{}:0)", hlo::quoted(name), hlo::quoted(origin->file), origin->line);
}

Values lower_ops(const Graph& graph, const Values& inputs, Scalars scalars, bool is_main) {
  hlo::Builder& builder = hlo::Builder::current();
  Values results;
  const auto value_of = [&](int32_t number) { return number < 0 ? inputs[~number] : results[number]; };
  std::unordered_map<Hash, int, HashOfHash> repeats;
  for (const OpRef& op : graph.ops) ++repeats[op->fingerprint];
  auto next_operand = graph.operands.begin();
  for (size_t i = 0; i < graph.ops.size(); ++i) {
    const Op& op = *graph.ops[i];
    const size_t first_fault = builder.faults().size();
    if (hlo::Module* const module = hlo::Module::if_any()) module->locate(location_of(graph, i, is_main));
    builder.begin_operator();
    Values operands(op.operand_types.size());
    for (Value& operand : operands) operand = value_of(*next_operand++);
    if (!op.takes_host_operands) operands = to_device(std::move(operands));
    std::ranges::copy(scalars.lower(op, std::move(operands), repeats[op.fingerprint] >= kFewestRepeats),
                      std::back_inserter(results));

    for (hlo::Fault& fault : std::span(builder.faults()).subspan(first_fault)) {
      fault.message = fmt::format("{}: {}", op.name, fault.message);
      fault.op = i;
    }
  }
  builder.location = 0;
  Values outputs;
  for (const Graph::Output& output : graph.outputs) outputs.push_back(value_of(output.value));
  return outputs;
}

}  // namespace

Values lower_main(const Graph& graph, const Values& inputs, Value scalars) {
  return lower_ops(graph, inputs, Scalars(scalars), /*is_main=*/true);
}

Values lower_main(const Graph& graph, const Values& inputs, std::span<const int64_t> scalars) {
  return lower_ops(graph, inputs, Scalars(scalars), /*is_main=*/true);
}

Values lower_inline(const Graph& graph, const Values& inputs, Value scalars) {
  return lower_ops(graph, inputs, Scalars(scalars), /*is_main=*/false);
}

}  // namespace lazuli::tape
