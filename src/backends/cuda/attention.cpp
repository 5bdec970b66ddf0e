// Attention on cuDNN. XLA compiles a call whatever its arguments, so cuDNN's limits are checked here.
#include <cmath>

#include "backends/cuda/cudnn_call.h"
#include "backends/cuda/rewrites.h"
#include "hlo/elementwise.h"
#include "hlo/partitioning.h"
#include "hlo/shape.h"
#include "hlo/structured.h"

namespace lazuli::cuda {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

// A bias has the query's dtype, and an even number of rows and of columns, which do not broadcast.
bool suits_bias(const AttentionOperands& x) {
  const Dims positions{x.query.size(2), x.key.size(2)};
  return !x.is_causal && (x.mask.dtype() == DType::kBool || x.mask.dtype() == x.query.dtype()) &&
         pick(x.mask.dims(), {2, 3}) == positions && positions[0] % 2 == 0 && positions[1] % 2 == 0;
}

// These hold from Ampere on. Dropout is left out, because XLA gives cuDNN a seed that is fixed in the
// program.
bool suits_cudnn(const AttentionOperands& x) {
  constexpr int64_t kMostFeatures = 128, kFeatureStep = 8;
  return target().has.fused_attention && x.is_ordinary() && is_16_bit_float(x.query.dtype()) &&
         x.query.size(3) <= kMostFeatures && x.query.size(3) % kFeatureStep == 0 && x.query.size(2) > 1 &&
         x.key.size(2) > 1 && std::isfinite(x.scale) && (!x.is_causal || x.query.size(2) <= x.key.size(2)) &&
         (!x.mask.defined() || suits_bias(x)) && (!restricts_splits() || can_split_cudnn_calls());
}

// cuDNN makes NaN of a row that is all -inf, or that overflows when it changes the exponent's base.
Values with_bias(Values arrays, const AttentionOperands& x) {
  if (!x.mask.defined()) return arrays;
  const Value least = constant(x.query.dtype() == DType::kFloat16 ? -65504.0 : -0x1p41, x.query.dtype());
  arrays.push_back(x.mask.dtype() == DType::kBool ? select(x.mask, 0, least) : maximum(x.mask, least));
  return arrays;
}

}  // namespace

Values Rewrites::attention(const AttentionOperands& operands) {
  if (!suits_cudnn(operands)) return {};
  const CudnnCall call{.is_gradient = false, .is_causal = operands.is_causal, .scale = operands.scale};
  Values results = call(with_bias({operands.query, operands.key, operands.value}, operands));
  const Value mask = operands.mask;
  if (!mask.defined()) return results;
  const Value sees_any = reduce_any(mask.dtype() == DType::kBool ? mask : mask != lowest(mask.dtype()), {3});
  return {select(unsqueeze(sees_any, 3), results[0], 0),
          select(sees_any, results[1], lowest(DType::kFloat32))};
}

Values Rewrites::attention_gradient(const AttentionOperands& operands, Value grad, Value result,
                                    Value logsumexp) {
  if (!suits_cudnn(operands)) return {};
  // Under this, a query that sees no key has weights of 0.
  if (operands.mask.defined()) logsumexp = select(logsumexp == lowest(DType::kFloat32), 0, logsumexp);
  const CudnnCall call{.is_gradient = true, .is_causal = operands.is_causal, .scale = operands.scale};
  return call(with_bias({operands.query, operands.key, operands.value, logsumexp, grad, result}, operands));
}

}  // namespace lazuli::cuda
