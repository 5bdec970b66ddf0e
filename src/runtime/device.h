// One device's tape, and when it runs.
//
// A flush hands the tape to the queue, and then drives that. The lock is never held while waiting, so other
// threads go on recording, and a wait that Ctrl-C ends leaves its job queued for the next flush.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "base/lru_cache.h"
#include "runtime/queue.h"
#include "tape/recording.h"

namespace lazuli::runtime {

// Why a tape is flushed.
enum class Cause : uint8_t {
  kAsked,
  kAskedForProgram,  // As that, but the graph is compiled even if it is new.
  kRead,
  kUnmarkedStep,
  kLimit,
};

class Device {
 public:
  Device(int index, pjrt::Device& hardware, compile::Compiler& compiler, const Backend& backend)
      : index_(index), hardware_(hardware), backend_(backend), queue_(hardware, compiler, backend, tape_) {}

  int index() const { return index_; }
  const pjrt::Device& hardware() const { return hardware_; }

  // From then on its programs run over all of these. Its own device is the process's first.
  void spread_over(Fleet fleet, Lockstep* lockstep);

  // Holds the lock, which also guards this device's cells.
  class Recording final : public tape::Recording {
   public:
    explicit Recording(Device& device);
    ~Recording() override;

    const Fleet& fleet() const { return device_.queue_.fleet(); }

    // Null ends it.
    void set_watch(tape::Watch* watch) { watch_ = device_.watch_ = watch; }

    // A 0-d int32 that each op with an outside effect takes, and replaces with a result of its own. That
    // keeps such ops alive, and in program order within a program and between programs.
    tape::DatumRef& effect_token();

    // Passes the token through the op, if it has an effect. The results leave that out.
    std::vector<tape::DatumRef> append(const tape::OpRef& op, std::vector<tape::DatumRef> operands,
                                       std::span<const int64_t> scalars = {});

    // A value that is on the host goes straight to its devices.
    tape::DatumRef shard(tape::TypedDatum value, const hlo::ShardingRef& sharding) override;

   private:
    tape::OriginRef origin_;  // Found before the lock is taken.
    std::unique_lock<std::mutex> lock_;
    Device& device_;
  };

  // For after each operator, without the lock. Flushes in eager mode, and once the tape is too long.
  void flush_if_due() {
    if (is_due_.load(std::memory_order_relaxed)) [[unlikely]] {
      flush_unasked();
    }
  }

  // For before each operator. Waiting until then lets a marker or a read come first, and gradients be freed.
  void flush_if_step_ended() {
    if (has_unmarked_step_ended) [[unlikely]] {
      end_unmarked_step();
    }
  }

  // May flush first, so that the tape does not hold ever more uploads.
  tape::DatumRef upload(std::span<const std::byte> data, const hlo::Type& type);

  // The datum's elements, and the parts of this process's devices, which last while the caller holds both
  // them and the datum. Both flush if the datum is pending, and raise the faults of the executions that they
  // wait for.
  Rows download(const tape::DatumRef& datum, const hlo::Type& type);
  std::pair<std::vector<Rows>, hlo::ShardingRef> download_shards(const tape::DatumRef& datum,
                                                                 const hlo::Type& type);

  // Computes the datum likewise, and gives its buffer's address. Only for a device that is not spread.
  Rows pin(const tape::DatumRef& datum, const hlo::Type& type);

  // Whether an op with an outside effect is recorded and not launched.
  bool has_pending_effects();

  // Launches all that is recorded, and does not wait for it to finish.
  void flush(Cause cause = Cause::kAsked);

  // Flushes if an op with an outside effect is pending, unless this thread is tracing or may not flush.
  void launch_pending_effects();

  // Waits for all that has been launched. The first also raises this thread's faults.
  void wait();
  void settle();

  // Identifies the programs that the last flush launched, if any.
  std::optional<Hash> last_flushed();

  // While there is a reason, this thread's flushes raise an error that gives it, and leave the tape as it is.
  static void forbid_flush(std::optional<std::string> reason);

  // In a step that the user has marked out, this thread flushes only when it must, and compiles at once.
  static inline thread_local bool in_step = false;
  // Any flush on this thread clears it.
  static inline thread_local bool has_unmarked_step_ended = false;
  static inline std::atomic<bool> is_eager = false;
  // Whether the user wants a run to repeat bit for bit, and so nothing to depend on the clock.
  static inline bool (*must_repeat)() = nullptr;
  // Called without the lock, before the failure is raised.
  static inline void (*undo_listener)(const Undone&) = nullptr;

 private:
  std::unique_lock<std::mutex> lock();
  void flush_unasked();
  void end_unmarked_step();
  void compute(const tape::DatumRef& datum);
  const tape::Datum& place_unpadded(const tape::DatumRef& datum, const hlo::Type& type);
  tape::DatumRef work_out_apart(const tape::TypedDatum& condition);
  void settle_through(std::unique_lock<std::mutex>& held, int64_t execution);

  const int index_;
  pjrt::Device& hardware_;
  const Backend& backend_;
  std::atomic<bool> is_due_ = false;

  std::mutex mutex_;
  tape::Tape tape_;
  Queue queue_;
  tape::DatumRef effect_token_;
  tape::Watch* watch_ = nullptr;
  // One-byte values that have been read, by recipe. Libraries test conditions on positions and masks in the
  // middle of a step; one that has been computed before need not split the step again.
  LruCache<std::byte> known_conditions_{1024};
  bool has_worked_apart_ = false;
  // What has piled up since the last flush.
  size_t records_at_last_check_ = 0;
  int64_t uploaded_bytes_ = 0;
  int64_t recording_since_ = 0;  // On the timeline.
};

}  // namespace lazuli::runtime
