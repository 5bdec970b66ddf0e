// Graphs that differ only in their sizes, and the padded graphs that serve them.
#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "buckets/variation.h"

namespace lazuli::buckets {

struct PaddedGraph {
  tape::Graph graph;
  std::vector<tape::PaddingRef> inputs, outputs;
  // Those that vary, even where they fill their buckets.
  std::vector<Hint> varying_inputs;
  // The positions of the ops into which a size that varies is built.
  std::vector<size_t> ops_at_true_shape;
  // Of the matmuls whose sizes vary.
  double flops = 0, true_flops = 0;

  // Equal for those that are padded to the same sizes.
  Hash buckets() const;

  // From those of the original.
  std::vector<int64_t> scalars(std::span<const int64_t> given) const;
};

class Family {
 public:
  struct Request {
    std::vector<Hint> hints;
    std::vector<bool> is_free;  // Of each input: whether it may be donated.
    double flops_per_byte;      // The device's: how many it does in the time that it moves one.
    bool pads_all = false;

    Hash key() const;
  };

  static Hash key_of(const tape::Graph& graph);

  Family(const tape::Graph& first, const Hash& first_key) : first_ops_(first.ops), first_key_(first_key) {}

  // Whether most of its ops are the first graph's, as in a step of decoding. Padding then costs little.
  bool is_mostly_fixed(const tape::Graph& graph) const;

  // Nothing if no size or number varies.
  std::optional<PaddedGraph> pad(const tape::Graph& graph, const Hash& key, const Request& request);

 private:
  class Sketches;

  Watched watch(size_t position, const tape::OpRef& op, const Hash& key, Sketches& sketches);

  std::vector<tape::OpRef> first_ops_;
  Hash first_key_;
  // By the ops' positions, and then by their sketches' structures. An op of which nothing varies has none.
  std::unordered_map<size_t, std::unordered_map<Hash, Experience, HashOfHash>> experience_;
};

}  // namespace lazuli::buckets
