// Turns graphs into programs, in the background, and remembers the most recently used.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_set>
#include <vector>

#include "base/completion.h"
#include "base/lru_cache.h"
#include "graph/graph.h"
#include "pjrt/client.h"

namespace lazuli::graph {

struct Program {
  Hash key;

  // The other fields are set, and never change again, when this finishes.
  Completion compiled;

  std::unique_ptr<pjrt::Executable> executable;
  std::vector<int64_t> result_bytes;
  std::vector<Error> faults;

  // After a failure, the fingerprints of the ops to blame. Empty if none stands out.
  std::unordered_set<Hash, HashOfHash> culprits;
};

class Compiler {
 public:
  // A program that would allocate more than `memory_limit` bytes fails here, while its inputs are intact.
  Compiler(const pjrt::Client& client, pjrt::Options defaults, int64_t memory_limit);

  // Returns at once, possibly with a program that is still being compiled.
  std::shared_ptr<const Program> program_for(Graph graph);

  // The user's overrides of XLA's flags, for the programs to come. Ones that XLA rejects throw here.
  void set_options(const pjrt::Options& overrides);

  size_t cached_programs() const;

 private:
  std::shared_ptr<const Program> start(const Hash& key, Graph graph, const pjrt::Options& options) const;
  void compile(const Graph& graph, const pjrt::Options& options, Program& program) const;
  std::unordered_set<Hash, HashOfHash> blame(const Graph& graph, const pjrt::Options& options,
                                             const Error& error) const;

  const pjrt::Client& client_;
  const pjrt::Options defaults_;
  const int64_t memory_limit_;

  mutable std::mutex mutex_;
  pjrt::Options options_;
  Hash options_hash_;
  std::unordered_set<Hash, HashOfHash> accepted_options_;
  LruCache<std::shared_ptr<const Program>> cache_;
};

}  // namespace lazuli::graph
