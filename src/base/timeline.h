// What the library did when, for profilers. Off, a span costs one load.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

namespace lazuli::timeline {

// Times are nanoseconds since the epoch.
struct Event {
  const char* name;
  int64_t thread;
  int64_t start;
  int64_t length;
};

// For work that runs on a device.
constexpr int64_t kNoThread = 0;

inline std::atomic<bool> enabled = false;

int64_t now();

// The time, or 0 while the timeline is off.
int64_t start();

// Ends now. Does nothing for a start of 0.
void add(const char* name, int64_t start);
void add(const char* name, int64_t start, int64_t thread);

// All that was added since the last call, and the number of events that found no room.
std::pair<std::vector<Event>, int64_t> take();

class Span {
 public:
  explicit Span(const char* name) : name_(name), start_(start()) {}
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() { add(name_, start_); }

 private:
  const char* name_;
  int64_t start_;
};

}  // namespace lazuli::timeline
