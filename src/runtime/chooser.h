// Chooses how a graph runs: as its own program, as one for a bucket of sizes, or replayed on the host.
// docs/steps.md gives the rules in the user's terms. The device's lock guards it.
#pragma once

#include <deque>
#include <memory>
#include <unordered_set>
#include <vector>

#include "buckets/family.h"
#include "compile/compiler.h"
#include "compile/explanation.h"
#include "runtime/backend.h"
#include "runtime/fleet.h"
#include "runtime/recurrence.h"

namespace lazuli::runtime {

// What the settings and the caller allow for one flush.
struct Latitude {
  enum class Buckets : uint8_t { kNever, kWhenSizesVary, kAlways };

  hlo::Target target;
  bool is_for_read = false;
  bool may_replay = false;
  bool may_compile_in_background = false;
  Buckets buckets = Buckets::kWhenSizesVary;
};

// With neither a program nor cuts, the graph is replayed.
struct Way {
  std::shared_ptr<const compile::Program> program;
  std::shared_ptr<const buckets::PaddedGraph> padded;  // If that is what the program is for.
  std::vector<size_t> cuts;  // The positions of ops that are to be jobs of their own.
};

class Chooser {
 public:
  struct Occasion {
    const tape::Tape& tape;
    const tape::BoundGraph& bound;
    Hash key;
    const Latitude& latitude;
    int64_t flush;
    bool is_new;  // Not a part of a replay, and not a second try.
  };

  Chooser(compile::Compiler& compiler, const Backend& backend, const Fleet& fleet)
      : compiler_(compiler), backend_(backend), fleet_(fleet) {}

  Way choose(const Occasion& occasion);

  // Begins to compile a graph that is due soon, unless it may well be padded.
  void prepare(const tape::Graph& graph);

  void note_launch(int64_t execution, const tape::BoundGraph& bound, const Hash& key);

 private:
  struct Kin;
  struct Standing;

  // A graph that has run once at its own sizes.
  struct Debut {
    int64_t execution;
    tape::Graph graph;
    Hash key;
    std::vector<bool> is_free;
    std::vector<std::pair<int64_t, int32_t>>
        sources;  // Each input's execution, and its place among the outputs.
  };

  Way choose_anew(const Occasion& occasion, std::shared_ptr<const compile::Program> begun,
                  Recurrence::Verdict verdict);
  Standing standing_of(const Occasion& occasion, Kin& kin, const Recurrence::Verdict& verdict);
  bool can_replay(const tape::Graph& graph, const Recurrence::Verdict& verdict) const;
  Kin& kin_of(const tape::Graph& graph, const Hash& key);
  std::shared_ptr<const buckets::PaddedGraph> pad(Kin& kin, const tape::Graph& graph, const Hash& key,
                                                  const buckets::Family::Request& request);
  std::shared_ptr<const compile::Program> compile_padded(const Occasion& occasion, Kin& kin,
                                                         const buckets::PaddedGraph& padded,
                                                         bool is_waited_for);
  std::shared_ptr<const compile::Program> compile_exact(const Occasion& occasion, bool is_waited_for);
  std::shared_ptr<const compile::Program> start(const Hash& key, const tape::Graph& graph,
                                                bool is_waited_for);
  std::shared_ptr<const compile::Program> start_in_background(const Hash& key, const tape::Graph& graph);
  bool has_room_in_background();
  void anticipate(const buckets::PaddedGraph& padded, std::span<const std::pair<int64_t, int32_t>> sources);

  compile::Compiler& compiler_;
  const Backend& backend_;
  const Fleet& fleet_;
  Recurrence recurrence_;
  Cycles cycles_;
  compile::Explainer explainer_;
  int64_t graphs_ = 0;
  int small_compiles_ = 0;
  bool has_seen_collective_ = false;

  LruCache<std::shared_ptr<Kin>> kin_{256};
  LruCache<std::shared_ptr<const buckets::PaddedGraph>> latest_padded_{16};
  std::deque<Debut> debuts_;
  std::optional<Hash> next_debut_;
  // With their graphs' keys. One that fails there is compiled again while the caller waits, to raise the
  // error.
  std::vector<std::pair<Hash, std::shared_ptr<const compile::Program>>> in_background_;
  std::unordered_set<Hash, HashOfHash> failed_in_background_;
};

}  // namespace lazuli::runtime
