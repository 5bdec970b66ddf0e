#include "base/process.h"

#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>

#include "base/before_exit.h"
#include "base/cgroup.h"
#include "base/completion.h"
#include "base/error.h"

namespace lazuli::process {
namespace {

// XLA's passes recurse along the program's longest chain. Only the pages that get touched cost memory.
constexpr size_t kBackgroundStackBytes = size_t{256} << 20;
constexpr std::chrono::seconds kExitGrace(1);

std::atomic<bool> is_forked_child = false;
std::atomic<int> awaited_at_exit = 0;

void* run_and_delete(void* work) {
  (*std::unique_ptr<std::function<void()>>(static_cast<std::function<void()>*>(work)))();
  return nullptr;
}

void exit_at_once_if_busy(int status, void* /*unused*/) {
  while (status == 0 && !forked() && awaited_at_exit > 0)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const auto deadline = std::chrono::steady_clock::now() + kExitGrace;
  while (Completion::unfinished() > 0) {
    if (forked() || std::chrono::steady_clock::now() > deadline) {
      (void)std::fflush(nullptr);
      _exit(status);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

FinishedBeforeExit::FinishedBeforeExit() { ++awaited_at_exit; }
FinishedBeforeExit::~FinishedBeforeExit() { --awaited_at_exit; }

void run_in_background(std::function<void()> work) {
  auto* const owned = new std::function<void()>(std::move(work));
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kBackgroundStackBytes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, run_and_delete, owned);
  pthread_attr_destroy(&attributes);
  if (error != 0) {
    delete owned;
    fail("cannot start a thread: {}", std::generic_category().message(error));
  }
}

uint32_t thread_number() {
  static std::atomic<uint32_t> threads = 0;
  thread_local const uint32_t number = ++threads;
  return number;
}

void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
}

bool forked() { return is_forked_child.load(std::memory_order_relaxed); }

int64_t cores() {
  cpu_set_t allowed;
  const int64_t count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                            ? CPU_COUNT(&allowed)
                            : std::thread::hardware_concurrency();
  return std::min(count, cgroup::limits().cores.value_or(count));
}

int64_t memory_bytes() {
  struct sysinfo info{};
  if (sysinfo(&info) != 0) return std::numeric_limits<int64_t>::max();
  const auto within = [&](uint64_t units, std::optional<int64_t> limit) {
    return std::min(static_cast<int64_t>(units * info.mem_unit), limit.value_or(INT64_MAX));
  };
  const cgroup::Limits limits = cgroup::limits();
  return within(info.totalram, limits.memory_bytes) + within(info.totalswap, limits.swap_bytes);
}

void release_free_memory() { malloc_trim(0); }

// Handlers run last first, so this one comes before every static destructor.
void prepare_for_exit() { on_exit(exit_at_once_if_busy, nullptr); }

}  // namespace lazuli::process
