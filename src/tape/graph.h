// Records with their data replaced by numbers: everything that shapes a program, and nothing else.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "hlo/precision.h"
#include "hlo/target.h"
#include "tape/tape.h"

namespace lazuli::tape {

// The ops' results are numbered in turn from 0, and input i has the number ~i.
struct Graph {
  static constexpr int32_t kKept = -1;
  static constexpr int32_t kDonatedToAnyOutput = -2;

  struct Input {
    hlo::Type type;
    hlo::ShardingRef sharding;
    // The position of the output that takes its memory, or one of the constants above.
    int32_t donation = kKept;
    bool is_offloaded = false;
  };

  struct Output {
    int32_t value;
    hlo::ShardingRef sharding;  // Null if the partitioner chooses.
    bool is_offloaded = false;
  };

  std::vector<Input> inputs;
  std::vector<OpRef> ops;
  std::vector<int32_t> operands;  // Of each op in turn.
  std::vector<Output> outputs;
  std::optional<hlo::Precision> precision = hlo::requested_precision();
  hlo::Target target;
  int64_t partitions = 1;
  // Of each op, or empty. They are no part of the key.
  std::vector<OriginRef> origins;

  Hash key() const;

  // Shared by the graphs that differ only in shapes and attributes.
  Hash family() const;

  // Of each result, by its number.
  std::vector<const hlo::Type*> result_types() const;

  // The ops, and the inputs by their numbers, each after all that it needs. It goes depth first from the
  // outputs, and takes an op's last operand first. Parameters are numbered in this order, as in torch_xla.
  std::vector<int32_t> post_order() const;
};

// A graph, and the data that one run of it reads and makes. The pointers are into the tape.
struct BoundGraph {
  Graph graph;
  std::vector<Datum*> inputs;
  std::vector<Datum*> outputs;
  std::vector<bool> is_free;  // Of each input: whether it may be donated.
};

// The tape must be pruned. It is bound as it will be once the earlier ones, which are to run first, are gone.
BoundGraph bind(const Tape& tape, int64_t partitions = 1, std::span<const Tape* const> earlier = {});

// A copy of the part of a tape that some results need.
struct Slice {
  struct Request {
    // They are the first inputs, whether or not they are needed, and the search stops at them.
    std::span<const TypedDatum> parameters;
    std::span<const TypedDatum> results;
    // The positions of the records to take. The results of any others are inputs.
    int64_t start = 0;
    int64_t stop = std::numeric_limits<int64_t>::max();
    int64_t resume = std::numeric_limits<int64_t>::max();  // Those from here on are taken too.
    int64_t partitions = 1;
    // As in a flush.
    bool donates = false;
  };

  static Slice of(const Tape& tape, const Request& request);

  Graph graph;
  std::vector<DatumRef> inputs;
  std::vector<int64_t> scalars;
};

// The graph of one op alone, for the same devices as another graph.
Graph graph_of(const OpRef& op, const Graph& model);

}  // namespace lazuli::tape
