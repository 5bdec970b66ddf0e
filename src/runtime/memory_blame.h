// Which records to give up when a program does not fit in memory.
#pragma once

#include <cstdint>
#include <vector>

#include "tape/graph.h"

namespace lazuli::runtime {

struct MemoryBlame {
  std::vector<int64_t> positions;  // In order, and never empty.
  Error error;                     // It names the largest of their results.
};

// The records that make the largest values at the peak of memory, were they run one by one. Temporaries come
// first, since a batch can be made again, and weights that are still pending cannot.
MemoryBlame blame_for_memory(const tape::Tape& tape, const tape::BoundGraph& bound, int64_t memory_limit,
                             const Error& cause);

}  // namespace lazuli::runtime
