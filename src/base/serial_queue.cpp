#include "base/serial_queue.h"

#include <utility>

#include "base/process.h"

namespace lazuli {

void SerialQueue::add(std::function<void()> job) {
  const std::scoped_lock lock(state_->mutex);
  if (!state_->running) process::run_in_background([state = state_] { drain(*state); });
  state_->running = true;
  state_->jobs.push_back(std::move(job));
}

bool SerialQueue::idle() const {
  const std::scoped_lock lock(state_->mutex);
  return !state_->running;
}

void SerialQueue::drain(State& state) {
  while (true) {
    std::function<void()> job;
    {
      const std::scoped_lock lock(state.mutex);
      state.running = !state.jobs.empty();
      if (!state.running) return;
      job = std::move(state.jobs.front());
      state.jobs.pop_front();
    }
    job();
  }
}

}  // namespace lazuli
