// Spreads a kernel's work over XLA's own threads. A second pool, such as OpenMP's, would fight them for the
// cores.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

namespace xla::ffi {
class ThreadPool;
}

namespace lazuli::cpu {

class Pool {
 public:
  // A kernel of a partitioned program runs on all the devices at once, and so gets a share of the cores.
  Pool(xla::ffi::ThreadPool& pool, bool is_partitioned);

  // For a process with several devices, whose pool may have more threads than there are cores.
  static void share_cores(int64_t cores, int64_t devices);
  static int64_t cores_for_each_device();

  int64_t threads() const { return threads_; }

  // One that leaves all tasks to the calling thread.
  Pool alone() const {
    Pool copy = *this;
    copy.threads_ = 1;
    return copy;
  }

  // Calls `task` for each number below `count`, with ATen on one thread. This thread takes tasks too, and
  // waits only for those that others have begun, so it cannot deadlock when the rest of the pool is busy.
  void run(int64_t count, const std::function<void(int64_t)>& task) const;

  // The same for ranges that cover `count` items, each of which takes about `cost` simple operations.
  void run_ranges(int64_t count, int64_t cost,
                  const std::function<void(int64_t first, int64_t end)>& task) const;

  // For tasks of a few microseconds, which call no ATen and are soon followed by others. The helpers stay
  // awake for those a little while, since waking one takes as long as a task.
  void run_briefly(int64_t count, const std::function<void(int64_t)>& task) const;

 private:
  xla::ffi::ThreadPool& pool_;
  int64_t threads_;
};

constexpr int64_t divide_up(int64_t count, int64_t part) { return (count + part - 1) / part; }

// One of `parts` ranges of nearly equal length.
struct Share {
  Share(int64_t count, int64_t parts, int64_t index)
      : first(count * index / parts), size(count * (index + 1) / parts - first) {}

  int64_t first;
  int64_t size;
};

}  // namespace lazuli::cpu
