#include "runtime/profile.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <mutex>
#include <utility>

#include "base/attempt.h"
#include "base/timeline.h"
#include "tape/diagnostics.h"

namespace lazuli::runtime::profile {
namespace {

constexpr size_t kMostRuns = 1'000'000, kMostRecords = 1'000'000;
constexpr int64_t kUnfinished = std::numeric_limits<int64_t>::max();

struct Launch {
  std::shared_ptr<const compile::Profiled> program;
  std::vector<std::pair<tape::OpRef, tape::OriginRef>> records;
  std::atomic<int64_t> end = kUnfinished;
};

struct Log {
  std::mutex mutex;
  std::deque<std::shared_ptr<Launch>> launches;
  size_t records = 0;
  std::vector<pjrt::InstructionRun> runs;
  std::vector<Work> replayed;
  int64_t dropped = 0;
  bool has_asked_plugin = false;
  std::unique_ptr<pjrt::Profiler> profiler;

  bool has_room() {
    const bool has = runs.size() + replayed.size() < kMostRuns;
    dropped += has ? 0 : 1;
    return has;
  }

  void forget_oldest() {
    records -= launches.front()->records.size();
    launches.pop_front();
  }
};

// Never destroyed: a program may still run while the process exits.
Log& log() {
  static auto& instance = *new Log;
  return instance;
}

// A profile without the instructions is still of use.
void warn_of(const std::optional<Error>& error) {
  if (!error) return;
  tape::diagnostics::post(tape::diagnostics::Topic::kWarning,
                          fmt::format("the profile lacks the device's operators: {}", error->what()));
}

// A device runs its programs in order, so a run is of the first launch that had not ended before it.
Work attributed(pjrt::InstructionRun run, const std::deque<std::shared_ptr<Launch>>& launches) {
  const auto first = std::ranges::partition_point(
      launches, [&](const auto& launch) { return launch->end < run.start + run.length / 2; });
  for (const auto& launch : std::ranges::subrange(first, launches.end())) {
    const auto found = launch->program->labels.find(run.instruction);
    if (found == launch->program->labels.end()) continue;
    const tape::Label& label = found->second;
    if (label.position.value_or(launch->records.size()) >= launch->records.size())
      return {std::move(run), label.op};
    const auto& [op, origin] = launch->records[*label.position];
    return {std::move(run), op->role == tape::Op::Role::kCall ? label.op : op->qualified_name(), origin};
  }
  return {std::move(run)};
}

}  // namespace

std::shared_ptr<std::atomic<int64_t>> note_launch(const pjrt::Plugin& plugin,
                                                  std::shared_ptr<const compile::Profiled> program,
                                                  const tape::Tape& tape) {
  const auto launch = std::make_shared<Launch>(std::move(program));
  for (const tape::Record& record : tape.records()) launch->records.emplace_back(record.op, record.origin);
  const std::scoped_lock lock(log().mutex);
  if (!std::exchange(log().has_asked_plugin, true)) {
    warn_of(launch->program->compiled.error());
    warn_of(error_of([&] { log().profiler = pjrt::Profiler::start(plugin); }));
  }
  log().records += launch->records.size();
  log().launches.push_back(launch);
  while (log().records > kMostRecords && log().launches.size() > 1) log().forget_oldest();
  return {launch, &launch->end};
}

void add(pjrt::InstructionRun run) {
  const std::scoped_lock lock(log().mutex);
  if (log().has_room()) log().runs.push_back(std::move(run));
}

void add_replayed(const tape::Record& record, int64_t start) {
  if (start == 0) return;
  const int64_t length = timeline::now() - start;
  const std::scoped_lock lock(log().mutex);
  if (log().has_room())
    log().replayed.push_back({{"", "Replay", start, length}, record.op->qualified_name(), record.origin});
}

Taken take(bool stops_plugin) {
  const std::scoped_lock lock(log().mutex);
  Taken taken{std::exchange(log().replayed, {}), std::exchange(log().dropped, 0)};
  std::vector<pjrt::InstructionRun> runs = std::exchange(log().runs, {});
  if (stops_plugin) log().has_asked_plugin = false;
  if (const auto profiler = stops_plugin ? std::move(log().profiler) : nullptr) {
    warn_of(error_of([&] {
      taken.xspace = profiler->finish();
      runs = pjrt::instruction_runs_in(taken.xspace);
    }));
  }
  for (pjrt::InstructionRun& run : runs) taken.work.push_back(attributed(std::move(run), log().launches));
  while (!log().profiler && !log().launches.empty() && log().launches.front()->end != kUnfinished)
    log().forget_oldest();
  return taken;
}

}  // namespace lazuli::runtime::profile
