#include "base/completion.h"

#include <utility>

namespace lazuli {
namespace {

constexpr std::chrono::milliseconds kBriefWait(50);

void wait_without_interruption(const std::function<bool()>& wait_briefly) {
  while (!wait_briefly()) {
  }
}

std::atomic<Waiter> current_waiter = wait_without_interruption;
std::atomic<int> unfinished_count = 0;

}  // namespace

Completion::Completion() { ++unfinished_count; }

void Completion::finish(std::optional<Error> error) {
  {
    const std::scoped_lock lock(mutex_);
    error_ = std::move(error);
    done_.store(true, std::memory_order_release);
  }
  finished_.notify_all();
  --unfinished_count;
}

void Completion::wait() const {
  if (done()) return;
  current_waiter.load()([this] {
    std::unique_lock lock(mutex_);
    return finished_.wait_for(lock, kBriefWait, [this] { return done(); });
  });
}

int Completion::unfinished() { return unfinished_count; }

void allow_interruption() {
  current_waiter.load()([has_waited = false]() mutable { return std::exchange(has_waited, true); });
}

void set_waiter(Waiter waiter) { current_waiter = waiter; }

}  // namespace lazuli
