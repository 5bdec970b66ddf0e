// PyTorch's `linear` adds the bias to an xla tensor of three or more dimensions apart from the matmul. On
// every other device the two are one `addmm`, which rounds once and passes over the result once.
#include <ATen/core/Tensor.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear_native.h>
#include <torch/library.h>

#include "aten/tensor.h"

namespace lazuli::aten {
namespace {

using at::Tensor;

Tensor linear(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias) {
  const bool joins = bias && bias->defined() && has_cell(x) && has_cell(weight) && has_cell(*bias) &&
                     !x.is_nested() && x.dim() > 2 && x.numel() > 0 && weight.dim() == 2 &&
                     bias->sizes() == weight.sizes().slice(0, 1) && bias->scalar_type() == x.scalar_type();
  if (!joins) return at::native::linear(x, weight, bias);
  c10::DimVector sizes(x.sizes());
  sizes.back() = weight.size(0);
  return at::_unsafe_view(at::addmm(*bias, x.reshape({-1, x.size(-1)}), weight.t()), sizes);
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) { library.impl("linear", TORCH_FN(linear)); }

// It is reached under `inference_mode`.
TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("linear", TORCH_FN(linear)); }

}  // namespace
}  // namespace lazuli::aten
