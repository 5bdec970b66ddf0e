// One call of cuDNN's attention, in the form that XLA's CUDA compiler takes it.
#pragma once

#include "hlo/builder.h"
#include "pjrt/plugin.h"

namespace lazuli::cuda {

// Its arrays are [batch, head, position, feature], and the logsumexp has no features. The operands are the
// query, key and value; then for the gradient the logsumexp, the result's gradient and the result; and then
// perhaps a bias, whose batch and heads may broadcast.
struct CudnnCall {
  bool is_gradient;
  bool is_causal;
  double scale;

  // The result and the logsumexp, or the three gradients. In a partitioned program each device gets its own
  // part of the batch and the heads, for which the plugin must have been taught.
  hlo::Values operator()(const hlo::Values& operands) const;
};

void teach_to_split_cudnn_calls(const pjrt::Plugin& plugin);
bool can_split_cudnn_calls();

}  // namespace lazuli::cuda
