// Runs jobs one after another in the background. It has a thread only while it has jobs.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace lazuli {

class SerialQueue {
 public:
  // The job must not throw, and may outlive the queue.
  void add(std::function<void()> job);

  bool idle() const;

 private:
  struct State {
    std::mutex mutex;
    std::deque<std::function<void()>> jobs;
    bool running = false;
  };

  static void drain(State& state);

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace lazuli
