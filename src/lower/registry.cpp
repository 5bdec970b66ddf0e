#include "lower/registry.h"

namespace lazuli::lower {

std::deque<Lowering>& lowerings() {
  static auto& all = *new std::deque<Lowering>;
  return all;
}

}  // namespace lazuli::lower
