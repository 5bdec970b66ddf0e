// Decides whether a graph comes back often enough to be worth compiling. It goes by the latest launches
// alone, and never by the clock, so that a run repeats bit for bit.
#pragma once

#include <deque>

#include "base/hash.h"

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

}  // namespace lazuli::runtime
