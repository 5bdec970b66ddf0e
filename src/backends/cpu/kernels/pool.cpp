#include "backends/cpu/kernels/pool.h"

#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>
#include <dlfcn.h>
#include <xla/ffi/api/ffi.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <limits>
#include <memory>
#include <thread>

namespace lazuli::cpu {
namespace {

// Below this many operations, waking a thread costs more than it saves.
constexpr int64_t kSmallestTask = int64_t{1} << 16;
// More tasks than threads, since a thread may be busy with another part of the program.
constexpr int64_t kTasksPerThread = 4;

std::atomic<int64_t> shared_cores = std::numeric_limits<int64_t>::max(), sharing_devices = 1;

template <typename Function>
Function* from_torch(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD), name));
}

// XLA runs a small program on the thread that launches it, whose settings must come back.
class PlainAten {
 public:
  PlainAten() : threads_(at::get_num_threads()), mkl_threads_(set_threads(1, 1)) {}
  PlainAten(const PlainAten&) = delete;
  PlainAten& operator=(const PlainAten&) = delete;
  ~PlainAten() { set_threads(threads_, mkl_threads_); }

 private:
  // `at::set_num_threads` is for the whole process, and these two are for this thread.
  static int set_threads(int openmp, int mkl) {
    static auto* const set_openmp = from_torch<void(int)>("omp_set_num_threads");
    static auto* const set_mkl = from_torch<int(int)>("MKL_Set_Num_Threads_Local");
    if (set_openmp != nullptr) set_openmp(openmp);
    return set_mkl != nullptr ? set_mkl(mkl) : 0;
  }

  int threads_;
  int mkl_threads_;
  c10::InferenceMode inference_;
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::python_ks};
};

// Whether it comes true within the time between two brief jobs. Yielding could lose the core for much longer.
bool soon(const auto& is_true) {
  constexpr std::chrono::microseconds kLongestWait{50};
  const auto until = std::chrono::steady_clock::now() + kLongestWait;
  while (!is_true()) {
    if (std::chrono::steady_clock::now() > until) return false;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  return true;
}

// A helper may start after the kernel has returned, and then finds no task.
struct Job {
  const int64_t count;
  const std::function<void(int64_t)>* task;
  std::atomic<int64_t> next = 0;
  std::atomic<int64_t> finished = 0;
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure;

  void work() {
    if (next >= count) return;
    const PlainAten plainly;
    take_tasks();
  }

  void take_tasks() {
    for (int64_t index = next++; index < count; index = next++) {
      try {
        (*task)(index);
      } catch (...) {
        if (!has_failed.exchange(true)) failure = std::current_exception();
      }
      ++finished;
    }
  }

  void wait() const {
    while (finished < count) std::this_thread::yield();
    if (failure) std::rethrow_exception(failure);
  }
};

// Where brief jobs wait for the helpers that are awake.
class Board {
 public:
  void post(std::shared_ptr<Job> job) {
    latest_ = std::move(job);
    ++posts_;
  }

  // Whether one more helper is needed, to have so many. It then counts until its `help` ends.
  bool enlist(int64_t wanted) {
    int64_t now = helpers_;
    return now < wanted && helpers_.compare_exchange_strong(now, now + 1);
  }

  void help() {
    uint64_t seen = 0;
    while (soon([&] { return posts_ != seen; })) {
      seen = posts_;
      latest_.load()->take_tasks();
    }
    --helpers_;
  }

 private:
  std::atomic<std::shared_ptr<Job>> latest_;
  std::atomic<uint64_t> posts_ = 0;
  std::atomic<int64_t> helpers_ = 0;
};

}  // namespace

Pool::Pool(xla::ffi::ThreadPool& pool, bool is_partitioned)
    : pool_(pool),
      threads_(std::clamp<int64_t>(is_partitioned ? cores_for_each_device() : shared_cores.load(), 1,
                                   std::max<int64_t>(pool.num_threads(), 1))) {}

int64_t Pool::cores_for_each_device() { return shared_cores / sharing_devices; }

void Pool::share_cores(int64_t cores, int64_t devices) {
  shared_cores = cores;
  sharing_devices = devices;
}

void Pool::run(int64_t count, const std::function<void(int64_t)>& task) const {
  const auto job = std::make_shared<Job>(count, &task);
  for (int64_t helper = 1; helper < std::min(count, threads_); ++helper)
    pool_.Schedule([job] { job->work(); });
  job->work();
  job->wait();
}

void Pool::run_briefly(int64_t count, const std::function<void(int64_t)>& task) const {
  static auto& board = *new Board;
  if (count <= 1 || threads_ == 1) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  const auto job = std::make_shared<Job>(count, &task);
  board.post(job);
  while (board.enlist(std::min(count, threads_) - 1)) pool_.Schedule([] { board.help(); });
  job->take_tasks();
  soon([&] { return job->finished == count; });
  job->wait();
}

void Pool::run_ranges(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& task) const {
  const int64_t parts =
      std::max<int64_t>(1, std::min({count, count * cost / kSmallestTask, threads_ * kTasksPerThread}));
  run(parts, [&](int64_t index) {
    const Share share(count, parts, index);
    task(share.first, share.first + share.size);
  });
}

}  // namespace lazuli::cpu
