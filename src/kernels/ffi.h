// Lets the CPU plugin's programs call the collectives and the kernels.
#pragma once

#include "pjrt/plugin.h"

namespace lazuli::kernels {

void register_handlers(const pjrt::Plugin& plugin);

}  // namespace lazuli::kernels
