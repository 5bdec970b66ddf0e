// Named counters and sampled metrics, as `torch_xla.debug.metrics` reports them. Both live for the whole
// process, so a hot path looks one up once and keeps the reference.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <string>

namespace lazuli::metrics {

class Counter {
 public:
  void add(int64_t amount = 1) { value_.fetch_add(amount, std::memory_order_relaxed); }
  int64_t value() const { return value_.load(std::memory_order_relaxed); }
  void clear() { value_ = 0; }

 private:
  std::atomic<int64_t> value_ = 0;
};

struct Sample {
  double time;  // Seconds since the epoch.
  double value;
};

struct Summary {
  int64_t count = 0;
  double total = 0;
  std::deque<Sample> latest;
};

class Metric {
 public:
  // Returns the sample's number, for work that is counted as it starts and timed when it ends.
  int64_t add(double value);
  void amend(int64_t sample, double extra);

  Summary summary() const;
  void clear();

 private:
  mutable std::mutex mutex_;
  Summary summary_;
  int64_t samples_ever_ = 0;
};

class Stopwatch {
 public:
  double nanoseconds() const {
    return std::chrono::duration<double, std::nano>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

Counter& counter(const std::string& name);
Metric& metric(const std::string& name);

// Both leave out what has not been touched since it was cleared.
std::map<std::string, int64_t> counter_values();
std::map<std::string, Summary> metric_summaries();

void clear_counters();
void clear_metrics();

}  // namespace lazuli::metrics
