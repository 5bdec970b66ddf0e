// The devices over which programs run: one, or under SPMD those of every process of the job. They are
// numbered process by process, and each process has as many.
#pragma once

#include <cstdint>
#include <vector>

#include "hlo/type.h"
#include "pjrt/device.h"

namespace lazuli::runtime {

struct Fleet {
  std::vector<pjrt::Device*> own;
  int64_t first = 0;  // The number of the first of those.
  int64_t size = 1;
  bool shares_host_memory = false;

  int64_t own_count() const { return std::ssize(own); }
  int64_t process_of(int64_t device) const { return device / own_count(); }
  bool spans_processes() const { return size > own_count(); }

  // The positions in `own` of this process's devices, as they come in an order of all. An empty one is
  // natural.
  hlo::Dims own_in(const hlo::Dims& order) const {
    if (order.empty()) return hlo::range(0, own_count());
    hlo::Dims positions;
    for (const int64_t device : order) {
      if (process_of(device) == process_of(first)) positions.push_back(device - first);
    }
    return positions;
  }
};

}  // namespace lazuli::runtime
