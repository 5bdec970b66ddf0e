// Runs a record on PyTorch's CPU kernels, for any device. See runtime/backend.h.
#pragma once

#include "pjrt/device.h"
#include "tape/tape.h"

namespace lazuli::cpu {

bool replay_on_host(const tape::Tape& tape, const tape::Record& record, pjrt::Device& device);

}  // namespace lazuli::cpu
