#include "compile/program_text.h"

#include <algorithm>
#include <utility>

#include "hlo/barrier.h"
#include "hlo/elementwise.h"
#include "hlo/host_memory.h"
#include "hlo/module.h"
#include "hlo/partitioning.h"
#include "hlo/printer.h"
#include "hlo/scalars.h"
#include "hlo/shape.h"
#include "tape/lowering.h"

namespace lazuli::compile {
namespace {

using hlo::Value;
using hlo::Values;

std::vector<int32_t> inputs_in_parameter_order(const tape::Graph& graph) {
  std::vector<int32_t> order;
  for (const int32_t node : graph.post_order()) {
    if (node < 0) order.push_back(~node);
  }
  return order;
}

std::string listed(std::vector<std::string> attributes) {
  std::erase(attributes, "");
  return fmt::to_string(fmt::join(attributes, ", "));
}

std::string donation_attribute(int32_t donation) {
  if (donation == tape::Graph::kKept) return {};
  return donation == tape::Graph::kDonatedToAnyOutput
             ? "jax.buffer_donor = true"
             : fmt::format("tf.aliasing_output = {} : i32", donation);
}

// The partitioner would split a parameter of which nothing is said.
std::string parameter_attributes(Value parameter, const tape::Graph::Input& input, int64_t partitions) {
  return listed(
      {donation_attribute(input.donation), memory_kind_attribute(parameter),
       boundary_attribute(input.sharding ? input.sharding
                                         : hlo::Sharding::replicated(input.type.rank(), partitions))});
}

// A barrier hides that it is a parameter. Every matrix gets one, since XLA's simplifications may bring any of
// them to a matmul.
Value hidden_if_matrix(Value parameter) {
  const bool hides = hlo::target().needs.barrier_on_matrix_parameters && is_float(parameter.dtype()) &&
                     parameter.rank() >= 2;
  return hides ? hlo::behind_barrier({parameter})[0] : parameter;
}

// The meshes are known only once a program is lowered, so one with a permuted mesh is lowered again.
struct Attempt {
  hlo::Dims device_order;
  bool splits_contractions = true;
};

Lowered lower_program(const tape::Graph& graph, const Codegen& codegen, const Attempt& attempt) {
  const hlo::PrecisionScope precision(graph.precision);
  hlo::Module module(graph.target, graph.partitions);
  hlo::Builder builder;
  std::unique_ptr<ProgramRewrites> rewrites = codegen.rewrites(graph);
  module.rewrites = rewrites.get();
  module.labels_nodes = true;
  module.splits_contractions = attempt.splits_contractions;
  module.place_partitions(attempt.device_order);
  Lowered lowered{.input_of_parameter = inputs_in_parameter_order(graph)};
  hlo::Attributes attributes;
  Values inputs(graph.inputs.size());
  for (const int32_t i : lowered.input_of_parameter) {
    const auto& [type, sharding, donation, is_offloaded] = graph.inputs[i];
    const Value parameter = builder.parameter(boundary_type(type, sharding))
                                .on_host(is_offloaded && graph.target.has.host_memory);
    if (sharding) rewrites->note_sharding(parameter, *sharding);
    inputs[i] = from_boundary(hidden_if_matrix(parameter), type, sharding);
    attributes.parameters.push_back(parameter_attributes(parameter, graph.inputs[i], graph.partitions));
  }
  int64_t scalar_count = 0;
  for (const tape::OpRef& op : graph.ops) scalar_count += static_cast<int64_t>(op->scalar_count);
  const Value scalars = scalar_count == 0 ? Value() : builder.parameter(hlo::scalars_type(scalar_count));

  if (scalars.defined())
    attributes.parameters.push_back(parameter_attributes(scalars, {scalars.type()}, graph.partitions));

  Values results = lower_main(graph, inputs, scalars);
  const auto types = graph.result_types();
  for (size_t i = 0; i < results.size(); ++i) {
    auto [number, sharding, is_offloaded] = graph.outputs[i];
    const hlo::Type& type = number < 0 ? graph.inputs[~number].type : *types[number];
    if (is_stacked(results[i], type)) sharding = hlo::Sharding::manual(type.rank(), graph.partitions);
    results[i] = to_boundary(results[i], type, sharding);
    results[i] = is_offloaded ? to_host(results[i]) : to_device(results[i]);
    attributes.results.push_back(listed({boundary_attribute(sharding), memory_kind_attribute(results[i])}));
    lowered.result_types.push_back(type);
    lowered.result_shardings.push_back(std::move(sharding));
  }
  if (!builder.faults().empty()) {
    Values flags;
    for (const hlo::Fault& fault : builder.faults()) {
      lowered.faults.push_back({{fault.kind, fault.message}, fault.op});
      flags.push_back(reshape(convert(fault.happened, hlo::DType::kInt32), {1}));
    }
    results.push_back(concatenate(flags, 0));
    lowered.result_types.push_back(results.back().type());
    lowered.result_shardings.push_back(hlo::Sharding::replicated(1, graph.partitions));
    attributes.results.push_back(boundary_attribute(lowered.result_shardings.back()));
  }
  if (attempt.splits_contractions && module.has_permuted_mesh()) {
    return lower_program(graph, codegen,
                         attempt.device_order.empty() ? Attempt{module.order_of_shardings()}
                                                      : Attempt{.splits_contractions = false});
  }
  lowered.device_order = attempt.device_order;
  lowered.text = print_module(builder, results, attributes);
  lowered.rewrites = std::move(rewrites);
  return lowered;
}

}  // namespace

Lowered lower(const tape::Graph& graph, const Codegen& codegen) { return lower_program(graph, codegen, {}); }

std::string lower_for_reading(const tape::Graph& graph, std::span<const int64_t> scalars) {
  const hlo::PrecisionScope precision(graph.precision);
  hlo::Module module({}, graph.partitions, /*is_for_reading=*/true);
  hlo::Builder builder;
  hlo::Attributes attributes;
  Values inputs(graph.inputs.size());
  for (const int32_t i : inputs_in_parameter_order(graph)) {
    module.locate(fmt::format("\"p{}\"", attributes.parameters.size()));
    inputs[i] = builder.parameter(graph.inputs[i].type);
    attributes.parameters.push_back(boundary_attribute(graph.inputs[i].sharding));
  }
  module.locate({});
  return print_module(builder, lower_main(graph, inputs, scalars), attributes);
}

std::string lower_for_export(const tape::Graph& graph, std::span<const int64_t> scalars) {
  const hlo::PrecisionScope precision(graph.precision);
  hlo::Module module;
  hlo::Builder builder;
  for (const tape::Graph::Input& input : graph.inputs) builder.parameter(input.type);
  return print_module(builder, lower_main(graph, Values(builder.parameters()), scalars), {});
}

}  // namespace lazuli::compile
