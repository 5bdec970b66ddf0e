// Attention on ATen's flash kernels, which take a mask only as floats. A large one is converted a few rows at
// a time, so that no matrix of that size is ever made.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace lazuli::cpu {

// The arrays are float32, with one number of heads. The mask has four dimensions, or is undefined.
struct Flash {
  at::Tensor query, key, value, mask;
  bool is_causal;
  std::optional<double> scale;

  // The result and the logsumexp.
  std::vector<at::Tensor> forward() const;

  // The gradients of the query, key and value.
  std::vector<at::Tensor> backward(const at::Tensor& grad, const at::Tensor& result,
                                   const at::Tensor& logsumexp) const;
};

}  // namespace lazuli::cpu
