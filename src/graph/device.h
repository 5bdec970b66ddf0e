// One device's tape, and the way from there to finished buffers.
//
// A flush seals the tape into a queue of jobs, and then launches them in order. The lock is never held while
// waiting, so other threads go on recording, and a wait that Ctrl-C ends leaves its job queued for the next
// flush.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "base/lru_cache.h"
#include "graph/compiler.h"
#include "graph/graph.h"
#include "graph/tape.h"
#include "pjrt/device.h"

namespace lazuli::graph {

class Device {
 public:
  Device(int index, pjrt::Device& hardware, Compiler& compiler)
      : index_(index), hardware_(hardware), compiler_(compiler) {}

  int index() const { return index_; }
  const pjrt::Device& hardware() const { return hardware_; }

  // Holds the lock, which also guards this device's cells. Its holder must not call Python or wait.
  class Recording {
   public:
    explicit Recording(Device& device) : lock_(device.lock()), device_(device) {}
    Tape& tape() { return device_.tape_; }

    // A 0-d int32 that each op with an outside effect takes, and replaces with a result of its own. That
    // keeps such ops alive, and in program order within a program and between programs.
    DatumRef& effect_token();

   private:
    std::unique_lock<std::mutex> lock_;
    Device& device_;
  };

  DatumRef upload(std::span<const std::byte> data, const hlo::Type& type);

  // The datum's bytes in row-major order, which last while the caller holds both them and the datum. Flushes
  // if the datum is pending, and raises the faults of the executions that it waits for.
  std::shared_ptr<const void> download(const DatumRef& datum);

  // Whether an op with an outside effect is recorded and not launched.
  bool has_pending_effects();

  // Launches all that is recorded, and does not wait for it to finish.
  void flush();

  // While there is a reason, this thread's flushes raise an error that gives it, and leave the tape as it is.
  static void forbid_flush(std::optional<std::string> reason);

  // Waits for all that has been launched, and raises its faults.
  void wait();

  // Identifies what the last flush found on the tape, if it found anything.
  std::optional<Hash> last_flushed();

 private:
  struct Job {
    Tape tape;
    BoundGraph bound;
    std::shared_ptr<const Program> program;
    int failures = 0;
  };

  struct Run {
    int64_t number;
    std::shared_ptr<const Program> program;
    std::shared_ptr<const Completion> completion;
    pjrt::Buffer fault;
  };

  std::unique_lock<std::mutex> lock();
  std::shared_ptr<const Completion> advance();
  void launch(Job& job);
  void give_up_on(Job& job, const Error& error);
  void retire_finished();
  void wait_through(int64_t execution);

  const int index_;
  pjrt::Device& hardware_;
  Compiler& compiler_;

  std::mutex mutex_;
  Tape tape_;
  std::deque<Job> queue_;
  std::deque<Run> in_flight_;
  DatumRef effect_token_;
  // One-byte values that have been read, by recipe. Libraries test conditions on positions and masks in the
  // middle of a step; one that has been computed before need not split the step again.
  LruCache<std::byte> known_conditions_{1024};
  int64_t executions_ = 0;
  std::optional<Hash> last_flushed_;
  // Errors that have not been raised yet: the first failure of a program, and the first fault in the data.
  std::optional<Error> failure_;
  std::optional<Error> fault_;
};

}  // namespace lazuli::graph
