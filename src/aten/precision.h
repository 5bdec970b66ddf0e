// PyTorch's setting for float32 matmuls, in XLA's terms.
#pragma once

#include <ATen/Context.h>

#include "hlo/precision.h"

namespace lazuli::aten {

// `set_float32_matmul_precision`, `allow_tf32` and `fp32_precision` all end up in these two. The getter that
// goes with the first throws once they have been mixed.
inline hlo::Precision torch_precision() {
  // PyTorch holds this guard in the gradients of its linear algebra.
  if (at::NoTF32Guard::should_disable_tf32()) return hlo::Precision::kHighest;
  const auto allows = [](at::Float32Backend backend, at::Float32Precision precision) {
    return at::globalContext().float32Precision(backend, at::Float32Op::MATMUL) == precision;
  };
  if (allows(at::Float32Backend::MKLDNN, at::Float32Precision::BF16)) return hlo::Precision::kDefault;
  return allows(at::Float32Backend::CUDA, at::Float32Precision::TF32) ? hlo::Precision::kHigh
                                                                      : hlo::Precision::kHighest;
}

}  // namespace lazuli::aten
