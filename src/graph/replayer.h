// What the layers above add on our own CPU plugin: a replay of graphs that are not worth compiling, and
// kernels.
#pragma once

#include "base/settings.h"
#include "graph/tape.h"
#include "hlo/kernel.h"

namespace lazuli::graph {

// The operands are ready. It gives the results their host arrays, and may overwrite an operand that only the
// record holds; or else it changes nothing, and returns false. It runs under the device's lock.
using Replayer = bool (*)(const Tape& tape, const Record& record, pjrt::Device& device);

// Until there is one, every graph is compiled.
inline Replayer replayer = nullptr;

// Tells our own CPU plugin of the kernels. Until there is one, no program calls any.
inline void (*register_kernels)(const pjrt::Plugin& plugin) = nullptr;

inline void read_kernel_setting(bool is_own_cpu) {
  hlo::kernels_are_on =
      is_own_cpu && register_kernels != nullptr && settings::choice("LAZULI_KERNELS", {"1", "0"}) == "1";
}

}  // namespace lazuli::graph
