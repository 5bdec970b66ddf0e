// Left alone, XLA fetches from the host as early as it can and stores as late, so that offloading would cost
// memory. Barriers hold each move close to its place, and leave it some work to overlap with.
#pragma once

#include <deque>
#include <vector>

#include "hlo/builder.h"

namespace lazuli::hlo {

// The nodes that a function needs, in order, and its results.
struct FunctionBody {
  std::vector<const Node*> nodes;
  Values results;
  std::deque<Node> own_nodes;  // Those that no builder has.
};

// One without moves stays as it is.
FunctionBody with_moves_in_order(std::vector<const Node*> nodes, Values results);

}  // namespace lazuli::hlo
