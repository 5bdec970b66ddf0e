// XLA's foreign function interface, through which a program on the CPU calls our routines.
#pragma once

#include "pjrt/plugin.h"

namespace lazuli::kernels {

// Makes hlo::collective_call work on this plugin. Only the first call does anything.
void register_collective_handler(const pjrt::Plugin& plugin);

}  // namespace lazuli::kernels
