// PyTorch lets the indices of `x[i, j]` stay on the CPU.
#pragma once

#include "aten/operator.h"

namespace lazuli::aten {

void upload_indices(Arguments arguments, bool expand_masks);

inline void place_indices(const Operator& op, Arguments arguments) {
  const auto& parameters = op.lowering->parameters;
  if (parameters.size() < 2 || parameters[1].kind != lower::Kind::kIndices) return;
  // A write through one mask has the same shapes whatever the mask holds, so positions would only recompile.
  upload_indices(arguments, /*expand_masks=*/parameters.size() == 2);
}

}  // namespace lazuli::aten
