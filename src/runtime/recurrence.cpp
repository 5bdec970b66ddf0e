#include "runtime/recurrence.h"

#include <algorithm>

namespace lazuli::runtime {
namespace {

constexpr size_t kWindow = 32;
constexpr size_t kMostOperatorsOfSmallGraph = 32;

// A length picked from a few dozen meets neither bar by chance more than once in some hundred steps, and a
// few bucket sizes soon meet one.
constexpr int kInARow = 3, kInWindow = 8;

// A training loop is sure to go on, so its step compiles the second time. Code that is only run twice, to
// compare the results, takes one path both times.
constexpr size_t kStepWindow = 4;

Recurrence::Verdict note_among(std::deque<Recurrence::Launch>& latest, const Recurrence::Launch& launch,
                               bool updates_state) {
  int in_a_row = 1, in_window = 1;
  bool changes_shape = false, came_just_now = false, is_noted = false;
  for (size_t age = 0; age < latest.size(); ++age) {
    if (latest[age].key != launch.key) {
      changes_shape |= latest[age].family == launch.family;
      continue;
    }
    if (latest[age].flush == launch.flush) {
      is_noted = true;
      continue;
    }
    ++in_window;
    in_a_row += changes_shape ? 0 : 1;
    came_just_now |= age < kStepWindow;
  }
  if (!is_noted) latest.push_front(launch);
  if (latest.size() > kWindow) latest.pop_back();
  const bool is_training_step = updates_state && came_just_now && !changes_shape;
  const bool is_frequent = in_window >= kInWindow || is_training_step;
  return {is_frequent || in_a_row >= kInARow, is_frequent, changes_shape};
}

}  // namespace

Recurrence::Verdict Recurrence::note(const Launch& launch, bool updates_state) {
  const Verdict among_all = note_among(latest_, launch, updates_state);
  return launch.operators <= kMostOperatorsOfSmallGraph ? among_all
                                                        : note_among(latest_large_, launch, updates_state);
}

bool Cycles::note(const Hash& key, int64_t flush, int64_t launch) {
  constexpr int kEvenIntervals = 3, kOften = 8;
  Sightings now{flush, launch, 0, 1, 0};
  if (const Sightings* const before = seen_.find(key)) {
    const int64_t interval = launch - before->launch;
    now = before->flush == flush ? *before
                                 : Sightings{flush, launch, interval, std::min(before->count + 1, kOften),
                                             interval == before->interval ? before->even_intervals + 1 : 1};
    if (now.even_intervals >= kEvenIntervals) now.count = kOften;
  }
  seen_.insert(key, now);
  return now.count == kOften;
}

}  // namespace lazuli::runtime
