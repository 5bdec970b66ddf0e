// Cuts a long function into stages, for a compiler whose time grows with the square of a function's length.
// The stages are called in order, and the program is still one.
#pragma once

#include <span>
#include <vector>

#include "hlo/builder.h"

namespace lazuli::hlo {

struct Stage {
  Values arguments;                // Parameters of the whole, and results of earlier stages.
  std::vector<const Node*> nodes;  // In order. Views and constants are in each stage that uses them.
  Values results;
};

// `nodes` are all that the results need, in order and without the parameters. Gives nothing if they are few.
std::vector<Stage> cut_into_stages(std::span<const Node* const> nodes, const Values& results);

}  // namespace lazuli::hlo
