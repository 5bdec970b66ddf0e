// What the choice of a graph's way depends on.
#pragma once

#include <utility>
#include <vector>

#include "buckets/variation.h"
#include "tape/graph.h"

namespace lazuli::runtime {

bool needs_compiler(const tape::Op& op);

// Whether the host could fetch its inputs and replay it in less time than a compile takes.
bool is_small(const tape::Graph& graph);

// Whether it fills several with random numbers, from nothing.
bool initializes_tensors(const tape::Graph& graph);

bool can_be_padded(const tape::Graph& graph);

// The padding that its inputs have, and the marks on any of its values.
std::vector<buckets::Hint> hints_in(const tape::Tape& tape, const tape::BoundGraph& bound);

// Each input's execution, and its place among that one's outputs.
std::vector<std::pair<int64_t, int32_t>> sources_of(const tape::BoundGraph& bound);

}  // namespace lazuli::runtime
