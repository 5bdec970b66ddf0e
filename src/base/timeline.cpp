#include "base/timeline.h"

#include <unistd.h>

#include <chrono>
#include <mutex>

namespace lazuli::timeline {
namespace {

constexpr size_t kMaxEvents = 1'000'000;

struct Log {
  std::mutex mutex;
  std::vector<Event> events;
  int64_t dropped = 0;
};

// Never destroyed: other threads may still report while the process exits.
Log& log() {
  static auto& instance = *new Log;
  return instance;
}

}  // namespace

int64_t now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

int64_t start() { return enabled.load(std::memory_order_relaxed) ? now() : 0; }

void add(const char* name, int64_t start) {
  if (start != 0) add(name, start, gettid());
}

void add(const char* name, int64_t start, int64_t thread) {
  if (start == 0) return;
  const std::scoped_lock lock(log().mutex);
  if (log().events.size() < kMaxEvents) {
    log().events.push_back({name, thread, start, now() - start});
  } else {
    ++log().dropped;
  }
}

std::pair<std::vector<Event>, int64_t> take() {
  const std::scoped_lock lock(log().mutex);
  return {std::exchange(log().events, {}), std::exchange(log().dropped, 0)};
}

}  // namespace lazuli::timeline
