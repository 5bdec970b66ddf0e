// The way from flushed tapes to their values: each is replayed on the host or launched as a program, in
// order. The device's lock guards it, and it never waits.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "compile/compiler.h"
#include "runtime/backend.h"
#include "runtime/chooser.h"
#include "runtime/lockstep.h"
#include "runtime/reports.h"
#include "runtime/restaging.h"
#include "tape/history.h"
#include "tape/moving_views.h"

namespace lazuli::runtime {

// The writes from a position of the tape on have been taken back from the cells at these addresses.
struct Undone {
  int64_t position;
  std::vector<uint64_t> addresses;
};

class Queue {
 public:
  // `open` is the tape that is being recorded.
  Queue(pjrt::Device& hardware, compile::Compiler& compiler, const Backend& backend, tape::Tape& open)
      : fleet_{.own = {&hardware}, .shares_host_memory = backend.shares_host_memory()},
        compiler_(compiler),
        backend_(backend),
        open_(open),
        chooser_(compiler, backend, fleet_) {}

  const Fleet& fleet() const { return fleet_; }
  // The lockstep is null unless the fleet spans processes.
  void spread_over(Fleet fleet, Lockstep* lockstep);
  Lockstep* lockstep() const { return lockstep_; }

  // The tape must be pruned.
  void add(tape::Tape tape, const Latitude& latitude);

  // Whether an upload of this type is likely to be padded, and so had better wait on the host.
  bool expects_to_pad(const hlo::Type& type) const {
    return padded_uploads_.contains({type.dtype, type.rank()});
  }

  // Works until no job is left, and then returns null. Otherwise the caller lets go of the lock, waits for
  // the result, which may be done already, and calls again.
  std::shared_ptr<const Completion> advance();

  // The first of the executions up to this number that has not finished.
  std::shared_ptr<const Completion> unfinished_through(int64_t execution);
  int64_t executions() const { return executions_; }

  Reports& reports() { return reports_; }
  tape::History& history() { return history_; }

  // What has been undone since the last call.
  std::vector<Undone> take_undone() { return std::exchange(undone_, {}); }

  // Whether an execution has failed since the last call.
  bool take_breakdown() { return std::exchange(has_broken_down_, false); }

  // Identifies the programs that were launched since it was reset.
  std::optional<Hash> launched;

 private:
  struct Job {
    tape::Tape tape;
    Latitude latitude;
    int64_t flush = 0;
    bool is_new = true;  // Not a part of another job, and not a second try.
    tape::BoundGraph bound;
    Hash key;
    std::shared_ptr<const compile::Program> program;
    std::shared_ptr<const buckets::PaddedGraph> padded;
    std::shared_ptr<const compile::Profiled> profiled;
    Downloads downloads;
    bool has_looked_ahead = false;
    // For a replay: the values that the host cannot read as they lie, and their copies.
    std::unordered_map<tape::DatumRef, tape::DatumRef> fetched;
    std::optional<size_t> next_to_replay;
    double replay_nanoseconds = 0;
    int failures = 0;
    // Where the program spans processes. See launch_terms.h.
    std::shared_ptr<const Meeting> meeting;
    std::vector<tape::DatumRef> kept_for_peers;
    std::optional<std::vector<int64_t>> agreed_scalars;
  };

  struct Run {
    int64_t number;
    std::shared_ptr<const compile::Program> program;
    std::shared_ptr<const Completion> completion;
    tape::Graph graph;
    std::vector<Reports::Source> inputs;
    std::vector<uint32_t> fault_threads;  // Of each of the program's sites.
    pjrt::Buffer fault;
    // Unless the flags are in host memory. It begins with the run, since nothing may wait under the lock.
    pjrt::HostCopy fault_copy;
    // Destroying one of these may wait for the run to end.
    std::vector<pjrt::Buffer> donated;

    // What is still to be waited for, if anything is.
    std::shared_ptr<const Completion> awaited() const {
      return completion->done() && fault_copy.completion ? fault_copy.completion : completion;
    }
    bool has_finished() const { return completion->done() && awaited()->done(); }
  };

  void plan(Job& job);
  void cut_up(std::span<const size_t> ops);
  void look_ahead();
  std::shared_ptr<const Completion> fetch_operands(Job& job, const tape::Record& record);
  void hand_to_compiler(Job& job, size_t first, size_t end);
  std::shared_ptr<const Completion> restage(Job& job);
  std::shared_ptr<const Completion> replay(Job& job);
  std::shared_ptr<const Completion> agree_on(Job& job);
  size_t most_in_flight(const compile::Program& program) const;
  void launch(Job& job);
  void watch_faults(Run& run, Job& job) const;
  void give_up_on(Job& job, const Error& error);
  void undo_from(const tape::Record& record, const std::shared_ptr<const Error>& loss);
  void retire_finished();

  Fleet fleet_;
  Lockstep* lockstep_ = nullptr;
  compile::Compiler& compiler_;
  const Backend& backend_;
  tape::Tape& open_;
  tape::MovingViews moving_views_;
  Chooser chooser_;
  std::set<std::pair<hlo::DType, int64_t>> padded_uploads_;  // By dtype and rank.

  std::deque<Job> jobs_;
  std::deque<Run> in_flight_;
  int64_t flushes_ = 0;
  int64_t executions_ = 0;
  Reports reports_;
  tape::History history_;
  std::vector<Undone> undone_;
  bool has_broken_down_ = false;
  bool has_replayed_ = false;  // Since free memory was last released.
};

}  // namespace lazuli::runtime
