// From a graph to StableHLO.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace lazuli::graph {

// The program's parameters are the inputs and then, if there are scalars, one int64 vector of them all. Its
// results are the outputs and then, if it can fault, an int32: 0, or 1 + the position of the first fault.
struct Lowered {
  std::string text;
  std::vector<int32_t> input_of_parameter;
  std::vector<hlo::Type> result_types;
  std::vector<hlo::ShardingRef> result_shardings;  // Null where the partitioner chooses.
  std::vector<Error> faults;
  int64_t highest_reduced_rank = 0;
  bool has_calls = false;
  bool multiplies_bfloat16 = false;
};

Lowered lower(const Graph& graph);

// With the scalars as constants, and the outputs as a tuple. See hlo::Module.
std::string lower_for_reading(const Graph& graph, std::span<const int64_t> scalars);

// A module that stands alone: its parameters are the inputs in their own order, the scalars are constants,
// and nothing is donated or checked for faults.
std::string lower_for_export(const Graph& graph, std::span<const int64_t> scalars);

// Adds the ops to the current builder, and gives the outputs. `scalars` is their vector, if there are any.
hlo::Values lower_inline(const Graph& graph, const hlo::Values& inputs, hlo::Value scalars);

}  // namespace lazuli::graph
