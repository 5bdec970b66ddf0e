#include "runtime/chooser.h"

#include <algorithm>
#include <ranges>

#include "base/attempt.h"
#include "base/metrics.h"
#include "base/process.h"
#include "runtime/graph_traits.h"

namespace lazuli::runtime {

using buckets::PaddedGraph;
using compile::Program;
using tape::Graph;

namespace {

// A smaller graph compiles in a moment, and waiting for it keeps a run the same from bit to bit.
constexpr size_t kFewestOpsInBackground = 200;

// An accelerator's user wants the device. Small graphs go to the host only once they have become a habit.
constexpr int kSmallCompilesOnDevice = 2;

// Where a new shape can be replayed, up to so many shapes get programs of their own, and buckets are for a
// family with more that has come this often.
constexpr size_t kFewShapes = 8;
constexpr int64_t kLaunchesBeforeBuckets = 128;

// A read waits for an accelerator anyway, so the host may go on serving it for longer. Any other flush would
// not.
int64_t patience(bool is_host, bool is_for_read) {
  constexpr int64_t kForReads = 512, kForOthers = 16;
  return is_host ? kLaunchesBeforeBuckets : is_for_read ? kForReads : kForOthers;
}

constexpr size_t kMostCuts = 64, kDebutsRemembered = 8;

// Padding does not help a family that has needed so many more programs for buckets that had one already.
constexpr int kMostFutileCompiles = 4;

bool is_ready(const std::shared_ptr<const Program>& program) { return program && program->compiled.done(); }

}  // namespace

struct Chooser::Kin {
  buckets::Family family;
  std::unordered_set<Hash, HashOfHash> shapes;  // Only until there are more than a few.
  int64_t launches = 0;
  bool is_bucketed = false;
  std::vector<size_t> cuts;
  std::unordered_set<Hash, HashOfHash> served_buckets;
  int futile_compiles = 0;
};

struct Chooser::Standing {
  buckets::Family::Request request;
  bool can_replay;
  bool wants_buckets;
  bool wants_own_program;
};

Way Chooser::choose(const Occasion& occasion) {
  const Graph& graph = occasion.bound.graph;
  next_debut_.reset();
  auto program = compiler_.find(occasion.key);
  Recurrence::Verdict verdict{};
  if (occasion.is_new) {
    ++graphs_;
    const bool updates_state =
        std::ranges::any_of(graph.inputs, [](const auto& input) { return input.donation >= 0; });
    verdict = recurrence_.note(
        {occasion.key, program ? program->family : graph.family(), occasion.flush, graph.ops.size()},
        updates_state);
  }
  if (is_ready(program) && occasion.latitude.buckets != Latitude::Buckets::kAlways)
    return {std::move(program)};
  return choose_anew(occasion, std::move(program), verdict);
}

Chooser::Standing Chooser::standing_of(const Occasion& occasion, Kin& kin,
                                       const Recurrence::Verdict& verdict) {
  const Graph& graph = occasion.bound.graph;
  const Latitude& latitude = occasion.latitude;
  const bool is_host = backend_.shares_host_memory();
  Standing standing{.request = {.hints = hints_in(occasion.tape, occasion.bound),
                                .is_free = occasion.bound.is_free,
                                .flops_per_byte = backend_.flops_per_byte(),
                                .pads_all = latitude.buckets == Latitude::Buckets::kAlways},
                    .can_replay = latitude.may_replay && can_replay(graph, verdict)};
  const std::vector<buckets::Hint>& hints = standing.request.hints;
  const bool is_marked =
      std::ranges::any_of(hints, [](const buckets::Hint& hint) { return hint.buckets.has_value(); });
  const bool comes_round = occasion.is_new && cycles_.note(occasion.key, occasion.flush, graphs_);
  const bool has_many_shapes = kin.shapes.size() > kFewShapes;
  const auto pays_over_replay = [&] {
    return comes_round || kin.launches >= patience(is_host, latitude.is_for_read) ||
           (graph.ops.size() >= kFewestOpsInBackground && kin.family.is_mostly_fixed(graph));
  };
  const bool sizes_vary = standing.can_replay
                              ? has_many_shapes && pays_over_replay()
                              : !hints.empty() || (is_host ? has_many_shapes : kin.shapes.size() > 1);
  standing.wants_buckets =
      latitude.buckets != Latitude::Buckets::kNever && can_be_padded(graph) && !fleet_.spans_processes() &&
      (standing.request.pads_all ||
       (kin.futile_compiles < kMostFutileCompiles && (sizes_vary || is_marked || kin.is_bucketed)));
  const bool recurs =
      standing.can_replay && !is_host && latitude.is_for_read ? verdict.is_frequent : verdict.recurs;
  // One size of a family that has settled runs faster without masks. A mark says that it will not settle.
  standing.wants_own_program = !(standing.wants_buckets && (is_marked || standing.request.pads_all)) &&
                               (recurs || (comes_round && !(standing.wants_buckets && has_many_shapes)));
  return standing;
}

// `begun` is the graph's own program, if that is being compiled.
Way Chooser::choose_anew(const Occasion& occasion, std::shared_ptr<const Program> begun,
                         Recurrence::Verdict verdict) {
  const Graph& graph = occasion.bound.graph;
  has_seen_collective_ |= std::ranges::any_of(graph.ops, &tape::Op::has_effect);
  Kin& kin = kin_of(graph, occasion.key);
  ++kin.launches;
  if (kin.shapes.size() <= kFewShapes) kin.shapes.insert(occasion.key);
  const Standing standing = standing_of(occasion, kin, verdict);
  const bool pads_all = standing.request.pads_all && standing.wants_buckets;
  if (!pads_all && !begun && compiler_.is_on_disk(occasion.key))
    return {compiler_.start(occasion.key, graph)};
  // Replicas that changed over at different steps would no longer have equal weights.
  const bool may_go_on = occasion.latitude.may_compile_in_background && !has_seen_collective_ &&
                         graph.ops.size() >= kFewestOpsInBackground &&
                         !failed_in_background_.contains(occasion.key);
  const bool wants_own_program = standing.wants_own_program || (begun && !pads_all);

  if (standing.wants_buckets && !wants_own_program && !kin.cuts.empty()) return {.cuts = kin.cuts};
  auto padded =
      standing.wants_buckets && kin.cuts.empty() ? pad(kin, graph, occasion.key, standing.request) : nullptr;
  if (padded && !pads_all && !padded->ops_at_true_shape.empty() && graph.ops.size() > 1) {
    explainer_.note_true_shapes(graph, padded->ops_at_true_shape);
    if (padded->ops_at_true_shape.size() <= kMostCuts && !wants_own_program)
      return {.cuts = kin.cuts = padded->ops_at_true_shape};
    kin.futile_compiles = padded->ops_at_true_shape.size() <= kMostCuts ? 0 : kMostFutileCompiles;
    padded = nullptr;
  }
  if (padded && !wants_own_program) {
    const bool goes_on =
        may_go_on && standing.can_replay && !failed_in_background_.contains(padded->graph.key());
    auto program = compile_padded(occasion, kin, *padded, /*is_waited_for=*/!goes_on);
    return is_ready(program) || !goes_on ? Way{std::move(program), std::move(padded)} : Way{};
  }
  if (standing.can_replay && !wants_own_program) {
    if (occasion.is_new && !backend_.shares_host_memory()) explainer_.note_replay(graph);
    return {};
  }

  Way meanwhile{padded ? compiler_.find(padded->graph.key()) : nullptr, padded};
  if (!is_ready(meanwhile.program)) meanwhile = {};
  const bool goes_on = may_go_on && (meanwhile.program || standing.can_replay);
  if (!begun) begun = compile_exact(occasion, /*is_waited_for=*/!goes_on);
  return goes_on ? meanwhile : Way{std::move(begun)};
}

bool Chooser::can_replay(const Graph& graph, const Recurrence::Verdict& verdict) const {
  if (backend_.replay == nullptr) return false;
  const bool is_habit = small_compiles_ >= kSmallCompilesOnDevice || initializes_tensors(graph);
  if (!backend_.shares_host_memory() && !(is_habit && is_small(graph))) return false;
  const auto bars_replay = [&](const tape::OpRef& op) {
    // XLA may never make a huge intermediate, and refuses cleanly if it must.
    const auto is_huge = [&](const hlo::Type& type) { return type.bytes() > compiler_.memory_limit() / 8; };
    // A graph is cut around these only to spare a compile for every shape.
    return (needs_compiler(*op) && !verdict.changes_shape) || op->role == tape::Op::Role::kSharding ||
           std::ranges::any_of(op->result_types, is_huge);
  };
  // Processes that differed in what they replay would differ in the bits of their replicated values.
  return !fleet_.spans_processes() && std::ranges::none_of(graph.ops, bars_replay) &&
         std::ranges::none_of(graph.inputs, hlo::is_split, &Graph::Input::sharding);
}

Chooser::Kin& Chooser::kin_of(const Graph& graph, const Hash& key) {
  const Hash family = buckets::Family::key_of(graph);
  if (kin_.find(family) == nullptr) kin_.insert(family, std::make_shared<Kin>(buckets::Family(graph, key)));
  return **kin_.find(family);
}

std::shared_ptr<const PaddedGraph> Chooser::pad(Kin& kin, const Graph& graph, const Hash& key,
                                                const buckets::Family::Request& request) {
  static auto& time = metrics::metric("PaddingTime");
  const Hash asked = Hasher().add(key).add(request.key()).finish();
  if (const auto* const known = latest_padded_.find(asked)) return *known;
  const metrics::Stopwatch stopwatch;
  std::optional<PaddedGraph> padded;
  if (const auto error = error_of([&] { padded = kin.family.pad(graph, key, request); })) {
    metrics::counter("PaddingRefused").add();
    explainer_.note_refusal(*error);
    kin.futile_compiles = kMostFutileCompiles;
  }
  time.add(stopwatch.nanoseconds());
  if (!padded) return nullptr;
  auto shared = std::make_shared<const PaddedGraph>(*std::move(padded));
  latest_padded_.insert(asked, shared);
  return shared;
}

std::shared_ptr<const Program> Chooser::compile_padded(const Occasion& occasion, Kin& kin,
                                                       const PaddedGraph& padded, bool is_waited_for) {
  const Hash key = padded.graph.key();
  const bool is_first = !std::exchange(kin.is_bucketed, true);
  const auto known = compiler_.find(key);
  auto program = known ? known : start(key, padded.graph, is_waited_for);
  if (known) {
    kin.futile_compiles = std::max(kin.futile_compiles - 1, -kMostFutileCompiles);
  } else if (program) {
    if (!compiler_.is_on_disk(key)) explainer_.note_compile(occasion.bound.graph, graphs_, &padded.graph);
    if (!kin.served_buckets.insert(padded.buckets()).second && padded.ops_at_true_shape.empty())
      ++kin.futile_compiles;
  }
  if (is_first && occasion.latitude.buckets == Latitude::Buckets::kWhenSizesVary)
    anticipate(padded, sources_of(occasion.bound));
  return program;
}

std::shared_ptr<const Program> Chooser::compile_exact(const Occasion& occasion, bool is_waited_for) {
  const Graph& graph = occasion.bound.graph;
  auto program = start(occasion.key, graph, is_waited_for);
  if (!program) return nullptr;
  occasion.is_new ? explainer_.note_compile(graph, graphs_) : explainer_.note_part(graph);
  next_debut_ = occasion.key;
  return program;
}

// Null if it is not waited for, and enough are being compiled.
std::shared_ptr<const Program> Chooser::start(const Hash& key, const Graph& graph, bool is_waited_for) {
  if (is_waited_for) return compiler_.start(key, graph);
  return has_room_in_background() && !failed_in_background_.contains(key) ? start_in_background(key, graph)
                                                                          : nullptr;
}

std::shared_ptr<const Program> Chooser::start_in_background(const Hash& key, const Graph& graph) {
  metrics::counter("BackgroundCompile").add();
  return in_background_.emplace_back(key, compiler_.start(key, graph)).second;
}

bool Chooser::has_room_in_background() {
  constexpr int64_t kMost = 4;  // Each may take gigabytes.
  std::erase_if(in_background_, [this](const auto& entry) {
    if (!is_ready(entry.second)) return false;
    if (entry.second->compiled.error()) failed_in_background_.insert(entry.first);
    return true;
  });
  return std::ssize(in_background_) < std::clamp<int64_t>(process::cores(), 1, kMost);
}

void Chooser::prepare(const Graph& graph) {
  const Hash key = graph.key();
  if (kin_.find(buckets::Family::key_of(graph)) == nullptr && !compiler_.find(key) &&
      start(key, graph, /*is_waited_for=*/false))
    explainer_.note_compile(graph, graphs_);
}

void Chooser::note_launch(int64_t execution, const tape::BoundGraph& bound, const Hash& key) {
  if (std::exchange(next_debut_, std::nullopt) != key) return;
  if (is_small(bound.graph)) small_compiles_ = std::min(small_compiles_ + 1, kSmallCompilesOnDevice);
  debuts_.push_front({execution, bound.graph, key, bound.is_free, sources_of(bound)});
  if (debuts_.size() > kDebutsRemembered) debuts_.pop_back();
}

// What made an input that varies will come with other sizes too, as a prompt's graph does after the decoding
// that follows it. So its program for the bucket is compiled now.
void Chooser::anticipate(const PaddedGraph& padded, std::span<const std::pair<int64_t, int32_t>> sources) {
  for (const Debut& debut : debuts_) {
    buckets::Family::Request request{.is_free = debut.is_free, .flops_per_byte = backend_.flops_per_byte()};
    for (const buckets::Hint& input : padded.varying_inputs) {
      const auto [execution, output] = sources[~input.value];
      if (execution == debut.execution)
        request.hints.push_back({debut.graph.outputs[output].value, input.padding});
    }
    if (request.hints.empty() || !can_be_padded(debut.graph)) continue;
    Kin& kin = kin_of(debut.graph, debut.key);
    const auto earlier = pad(kin, debut.graph, debut.key, request);
    if (!earlier || !earlier->ops_at_true_shape.empty()) continue;
    kin.is_bucketed = true;
    if (const Hash key = earlier->graph.key(); !compiler_.find(key)) {
      start_in_background(key, earlier->graph);
      kin.served_buckets.insert(earlier->buckets());
      explainer_.note_compile(debut.graph, graphs_, &earlier->graph);
    }
    anticipate(*earlier, debut.sources);
  }
}

}  // namespace lazuli::runtime
