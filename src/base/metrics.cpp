#include "base/metrics.h"

#include <utility>

namespace lazuli::metrics {
namespace {

constexpr size_t kSamplesKept = 1024;

struct Registry {
  std::mutex mutex;
  std::map<std::string, Counter> counters;
  std::map<std::string, Metric> metrics;
};

// Never destroyed: other threads may still report while the process exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

int64_t Metric::add(double value) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::scoped_lock lock(mutex_);
  ++summary_.count;
  summary_.total += value;
  summary_.latest.push_back({now.count(), value});
  if (summary_.latest.size() > kSamplesKept) summary_.latest.pop_front();
  return samples_ever_++;
}

void Metric::amend(int64_t sample, double extra) {
  const std::scoped_lock lock(mutex_);
  const int64_t age = samples_ever_ - sample;
  if (age > summary_.count) return;  // It was cleared meanwhile.
  summary_.total += extra;
  if (age <= std::ssize(summary_.latest)) summary_.latest.end()[-age].value += extra;
}

Summary Metric::summary() const {
  const std::scoped_lock lock(mutex_);
  return summary_;
}

void Metric::clear() {
  const std::scoped_lock lock(mutex_);
  summary_ = {};
}

Counter& counter(const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  return registry().counters[name];
}

Metric& metric(const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  return registry().metrics[name];
}

std::map<std::string, int64_t> counter_values() {
  const std::scoped_lock lock(registry().mutex);
  std::map<std::string, int64_t> values;
  for (const auto& [name, counter] : registry().counters) {
    if (counter.value() != 0) values.emplace(name, counter.value());
  }
  return values;
}

std::map<std::string, Summary> metric_summaries() {
  const std::scoped_lock lock(registry().mutex);
  std::map<std::string, Summary> summaries;
  for (const auto& [name, metric] : registry().metrics) {
    if (Summary summary = metric.summary(); summary.count != 0) summaries.emplace(name, std::move(summary));
  }
  return summaries;
}

void clear_counters() {
  const std::scoped_lock lock(registry().mutex);
  for (auto& [name, counter] : registry().counters) counter.clear();
}

void clear_metrics() {
  const std::scoped_lock lock(registry().mutex);
  for (auto& [name, metric] : registry().metrics) metric.clear();
}

}  // namespace lazuli::metrics
