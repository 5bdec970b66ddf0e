#include "graph/lowering.h"

#include <algorithm>
#include <utility>

#include "hlo/barrier.h"
#include "hlo/module.h"
#include "hlo/partitioning.h"
#include "hlo/printer.h"
#include "hlo/shape.h"
#include "hlo/splits.h"

namespace lazuli::graph {
namespace {

using hlo::DType;
using hlo::Value;
using hlo::Values;

// Each device runs an op on its own part of a manual value. The ops that change shardings see the whole.
Values lower_on_devices(const Op& op, const Values& operands, const Values& scalars) {
  if (op.role == Op::Role::kSharding || op.role == Op::Role::kBarrier ||
      std::ranges::equal(operands, op.operand_types, std::not_fn(hlo::is_stacked))) {
    return op.lower(operands, scalars);
  }
  Values all = operands;
  all.insert(all.end(), scalars.begin(), scalars.end());
  std::vector<hlo::Type> types = op.operand_types;
  types.resize(all.size(), {DType::kInt64, {}});
  return on_each_device(all, types, [&](const Values& own) {
    const auto end = own.begin() + std::ssize(operands);
    return op.lower({own.begin(), end}, {end, own.end()});
  });
}

// The ops take their scalars in turn, from a vector or as constants.
class Scalars {
 public:
  explicit Scalars(Value packed) : packed_(packed) {}
  explicit Scalars(std::span<const int64_t> known) : known_(known) {}

  // They all pass through each barrier. Random numbers depend on nothing else, so XLA would otherwise draw
  // those of the whole step at its start, and hold them.
  Values lower(const Op& op, Values operands) {
    if (packed_.defined() && op.role == Op::Role::kBarrier) {
      operands.push_back(packed_);
      Values results = op.lower(operands, {});
      packed_ = results.back();
      results.pop_back();
      return results;
    }
    Values taken;
    for (; taken.size() < op.scalar_count; ++next_) {
      taken.push_back(packed_.defined() ? reshape(slice_axis(packed_, 0, next_, next_ + 1), {})
                                        : hlo::constant(known_[next_], DType::kInt64));
    }
    return lower_on_devices(op, operands, taken);
  }

 private:
  Value packed_;
  std::span<const int64_t> known_;
  int64_t next_ = 0;
};

std::string location_of(const Op& op, const Origin& origin) {
  const std::string name =
      origin.scope.empty() ? op.qualified_name() : origin.scope + "/" + op.qualified_name();
  return fmt::format("{}({}:{}:0)", hlo::quoted(name), hlo::quoted(origin.file), origin.line);
}

Values lower_ops(const Graph& graph, const Values& inputs, Scalars scalars, bool is_main) {
  hlo::Builder& builder = hlo::Builder::current();
  Values results;
  const auto value_of = [&](int32_t number) { return number < 0 ? inputs[~number] : results[number]; };
  auto next_operand = graph.operands.begin();
  for (size_t i = 0; i < graph.ops.size(); ++i) {
    const Op& op = *graph.ops[i];
    const size_t first_node = builder.nodes().size(), first_fault = builder.faults().size();
    Values operands(op.operand_types.size());
    for (Value& operand : operands) operand = value_of(*next_operand++);
    std::ranges::copy(scalars.lower(op, std::move(operands)), std::back_inserter(results));

    for (hlo::Fault& fault : std::span(builder.faults()).subspan(first_fault))
      fault.message = fmt::format("{}: {}", op.name, fault.message);
    if (!is_main || i >= graph.origins.size() || !graph.origins[i] || !graph.origins[i]->goes_into_programs)
      continue;
    for (size_t node = first_node; node < builder.nodes().size(); ++node)
      hlo::Module::current().locations[&builder.nodes()[node]] = location_of(op, *graph.origins[i]);
  }
  Values outputs;
  for (const Graph::Output& output : graph.outputs) outputs.push_back(value_of(output.value));
  return outputs;
}

std::vector<int32_t> inputs_in_parameter_order(const Graph& graph) {
  std::vector<int32_t> order;
  for (const int32_t node : graph.post_order()) {
    if (node < 0) order.push_back(~node);
  }
  return order;
}

// The partitioner would split a parameter of which nothing is said.
std::string parameter_attributes(const Graph::Input& input, int64_t partitions) {
  std::string sharding = boundary_attribute(
      input.sharding ? input.sharding : hlo::Sharding::replicated(input.type.rank(), partitions));
  if (input.donation == Graph::kKept) return sharding;
  const std::string donation = input.donation == Graph::kDonatedToAnyOutput
                                   ? "jax.buffer_donor = true"
                                   : fmt::format("tf.aliasing_output = {} : i32", input.donation);
  return sharding.empty() ? donation : fmt::format("{}, {}", donation, sharding);
}

// When a parameter is the right side of a product, the CPU plugin packs it once, and packs it again only if
// its address changes. A weight that is updated in place would go stale. A barrier hides that it is a
// parameter, and costs nothing. Every matrix gets one, since XLA's simplifications may bring any of them to a
// product.
Value hidden_if_matrix(Value parameter) {
  return is_float(parameter.dtype()) && parameter.rank() >= 2 ? hlo::behind_barrier({parameter})[0]
                                                              : parameter;
}

Lowered lower_program(const Graph& graph, bool splits_contractions) {
  const hlo::PrecisionScope precision(graph.precision);
  hlo::Module module(graph.partitions);
  hlo::Builder builder;
  hlo::Splits splits(builder, graph.partitions);
  module.splits_contractions = splits_contractions;
  module.calls_kernels = graph.calls_kernels;
  if (graph.calls_kernels && graph.partitions > 1) module.splits = &splits;
  Lowered lowered{.input_of_parameter = inputs_in_parameter_order(graph)};
  hlo::Attributes attributes;
  Values inputs(graph.inputs.size());
  for (const int32_t i : lowered.input_of_parameter) {
    const auto& [type, sharding, donation] = graph.inputs[i];
    const Value parameter = builder.parameter(boundary_type(type, sharding));
    if (sharding) splits.note(parameter, *sharding);
    inputs[i] = from_boundary(hidden_if_matrix(parameter), type, sharding);
    attributes.parameters.push_back(parameter_attributes(graph.inputs[i], graph.partitions));
  }
  int64_t scalar_count = 0;
  for (const OpRef& op : graph.ops) scalar_count += static_cast<int64_t>(op->scalar_count);
  const Value scalars = scalar_count == 0 ? Value() : builder.parameter({DType::kInt64, {scalar_count}});

  if (scalars.defined())
    attributes.parameters.push_back(parameter_attributes({scalars.type()}, graph.partitions));

  Values results = lower_ops(graph, inputs, Scalars(scalars), /*is_main=*/true);
  const auto types = graph.result_types();
  for (size_t i = 0; i < results.size(); ++i) {
    auto [number, sharding] = graph.outputs[i];
    const hlo::Type& type = number < 0 ? graph.inputs[~number].type : *types[number];
    if (is_stacked(results[i], type)) sharding = hlo::Sharding::manual(type.rank(), graph.partitions);
    results[i] = to_boundary(results[i], type, sharding);
    attributes.results.push_back(boundary_attribute(sharding));
    lowered.result_types.push_back(type);
    lowered.result_shardings.push_back(std::move(sharding));
  }
  if (!builder.faults().empty()) {
    for (const hlo::Fault& fault : builder.faults()) lowered.faults.emplace_back(fault.kind, fault.message);
    results.push_back(fault_code(builder.faults()));
    lowered.result_types.push_back(results.back().type());
    lowered.result_shardings.push_back(hlo::Sharding::replicated(0, graph.partitions));
    attributes.results.push_back(boundary_attribute(lowered.result_shardings.back()));
  }
  // The meshes are known only now.
  if (splits_contractions && module.has_permuted_mesh())
    return lower_program(graph, /*splits_contractions=*/false);
  lowered.text = print_module(builder, results, attributes);
  lowered.highest_reduced_rank = module.highest_reduced_rank();
  lowered.multiplies_bfloat16 = module.multiplies_bfloat16;
  lowered.has_calls =
      std::ranges::any_of(graph.ops, [](const OpRef& op) { return op->role == Op::Role::kCall; });
  return lowered;
}

}  // namespace

Lowered lower(const Graph& graph) { return lower_program(graph, /*splits_contractions=*/true); }

std::string lower_for_reading(const Graph& graph, std::span<const int64_t> scalars) {
  const hlo::PrecisionScope precision(graph.precision);
  hlo::Module module(graph.partitions, /*is_for_reading=*/true);
  hlo::Builder builder;
  hlo::Attributes attributes;
  Values inputs(graph.inputs.size());
  for (const int32_t i : inputs_in_parameter_order(graph)) {
    inputs[i] = builder.parameter(graph.inputs[i].type);
    module.locations[&inputs[i].node()] = fmt::format("\"p{}\"", attributes.parameters.size());
    attributes.parameters.push_back(boundary_attribute(graph.inputs[i].sharding));
  }
  return print_module(builder, lower_ops(graph, inputs, Scalars(scalars), /*is_main=*/true), attributes);
}

std::string lower_for_export(const Graph& graph, std::span<const int64_t> scalars) {
  const hlo::PrecisionScope precision(graph.precision);
  const hlo::Module module;
  hlo::Builder builder;
  for (const Graph::Input& input : graph.inputs) builder.parameter(input.type);
  return print_module(builder,
                      lower_ops(graph, Values(builder.parameters()), Scalars(scalars), /*is_main=*/true), {});
}

Values lower_inline(const Graph& graph, const Values& inputs, Value scalars) {
  return lower_ops(graph, inputs, Scalars(scalars), /*is_main=*/false);
}

}  // namespace lazuli::graph
