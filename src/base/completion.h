// The end of some work on another thread. Every long wait in the library is a wait for one of these, so
// this is the one place that lets the interpreter go and listens for Ctrl-C.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>

#include "base/error.h"

namespace lazuli {

class Completion {
 public:
  Completion();

  // Called exactly once, from any thread.
  void finish(std::optional<Error> error = std::nullopt);

  bool done() const { return done_.load(std::memory_order_acquire); }

  // Throws only what the waiter throws. The waiter may run Python, so the caller must hold no lock.
  void wait() const;

  // Meaningful once done.
  const std::optional<Error>& error() const { return error_; }

  // How much work has been started in this process and has not finished.
  static int unfinished();

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable finished_;
  std::atomic<bool> done_ = false;
  std::optional<Error> error_;
};

// A waiter calls `wait_briefly` until it returns true, or gives up by throwing.
using Waiter = void (*)(const std::function<bool()>& wait_briefly);
void set_waiter(Waiter waiter);

// For long work on the caller's own thread: lets the waiter do once what it does between brief waits.
void allow_interruption();

}  // namespace lazuli
