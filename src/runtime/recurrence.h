// Decides whether a graph comes back often enough to be worth compiling. It goes by the launches
// alone, and never by the clock.
#pragma once

#include <deque>

#include "base/lru_cache.h"

namespace lazuli::runtime {

class Recurrence {
 public:
  struct Launch {
    Hash key;
    Hash family;    // See Graph::family.
    int64_t flush;  // The pieces of one long tape may be alike, which does not show that it will come again.
    size_t operators;
  };

  struct Verdict {
    bool recurs;
    bool is_frequent;    // By more than coming a few times in a row.
    bool changes_shape;  // Others of its family came lately.
  };

  // `updates_state` says that the graph writes to its inputs, as a training step does.
  Verdict note(const Launch& launch, bool updates_state);

 private:
  // The newest first. A large graph is judged among the large, lest the dozens of small ones that log a
  // step's metrics hide the step.
  std::deque<Launch> latest_;
  std::deque<Launch> latest_large_;
};

// Finds the graphs that come back after longer than that.
class Cycles {
 public:
  // Whether it has come at even intervals for a while, or often at any. `launch` counts all graphs.
  bool note(const Hash& key, int64_t flush, int64_t launch);

 private:
  struct Sightings {
    int64_t flush, launch, interval;
    int count, even_intervals;
  };

  LruCache<Sightings> seen_{1 << 16};
};

}  // namespace lazuli::runtime
