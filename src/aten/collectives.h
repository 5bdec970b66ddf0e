// Collectives on tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "hlo/collective.h"

namespace lazuli::aten {

// Gives new, contiguous tensors. For xla tensors this only records. For CPU tensors, or none, it first
// finishes the collectives that are recorded, so that every rank keeps to program order, and then runs and
// waits.
std::vector<at::Tensor> collective(const hlo::Collective& collective, const std::vector<at::Tensor>& tensors);

// Runs every recorded collective to its end, and delivers every send.
void finish_collectives();

}  // namespace lazuli::aten
