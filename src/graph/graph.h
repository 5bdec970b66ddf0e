// A tape with its data replaced by numbers: everything that shapes a program, and nothing else.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "graph/op.h"
#include "graph/tape.h"
#include "hlo/precision.h"

namespace lazuli::graph {

// Values are numbered as they are first met: an op's new inputs, and then its results.
struct Graph {
  static constexpr int32_t kKept = -1;
  static constexpr int32_t kDonatedToAnyOutput = -2;

  std::vector<std::shared_ptr<const Op>> ops;
  std::vector<int32_t> operands;  // Of each op in turn.
  std::vector<int32_t> outputs;
  // For each input, the position of the output that takes its memory, or one of the constants above.
  std::vector<int32_t> donations;
  hlo::Precision precision = hlo::requested_precision();

  Hash key() const;
};

// A graph, and the data that one run of it reads and makes. The pointers are into the tape.
struct BoundGraph {
  Graph graph;
  std::vector<Datum*> inputs;
  std::vector<Datum*> outputs;
};

// The tape must be pruned, and everything that it needs from earlier tapes must have a buffer.
BoundGraph bind(const Tape& tape);

// The graph of one op alone.
Graph graph_of(const std::shared_ptr<const Op>& op);

// The program's parameters are the inputs and then, if there are scalars, one int64 vector of them all. Its
// results are the outputs and then, if it can fault, an int32: 0, or 1 + the position of the first fault.
struct Module {
  std::string text;
  std::vector<int64_t> result_bytes;
  std::vector<Error> faults;
  // The highest rank of a value that is reduced, or that a reduced one comes from since the last product.
  int64_t highest_reduced_rank = 0;
};

Module lower(const Graph& graph);

}  // namespace lazuli::graph
