// Attention on our kernels.
#include <algorithm>

#include "backends/cpu/rewrites/few_queries.h"
#include "backends/cpu/rewrites/rewrites.h"
#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "hlo/structured.h"

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

Value by_position(Value x) { return transpose(x, x.rank() == 4 ? Dims{0, 2, 1, 3} : Dims{0, 2, 1}); }

// The kernels want a key for each head of the query.
Dims in_head_groups(Value x, const AttentionOperands& attention) {
  const int64_t heads = attention.key.size(1);
  return {x.size(0), heads, attention.query.size(1) / heads, x.size(2), x.size(3)};
}

Value for_each_head(Value x, const AttentionOperands& attention) {
  if (x.size(1) == attention.query.size(1)) return x;
  return reshape(broadcast_in_dim(x, in_head_groups(x, attention), {0, 1, 3, 4}),
                 {x.size(0), attention.query.size(1), x.size(2), x.size(3)});
}

Value summed_over_groups(Value x, const AttentionOperands& attention) {
  return x.size(1) == attention.key.size(1) ? x : reduce_sum(reshape(x, in_head_groups(x, attention)), {2});
}

// The query, key and value, or nothing if the kernels do not suit them.
Values arrays_for(KernelCalls& kernels, const AttentionOperands& attention) {
  if (!attention.is_ordinary() || is_off(Family::kAttention)) return {};
  const Values arrays{widen(attention.query), for_each_head(widen(attention.key), attention),
                      for_each_head(widen(attention.value), attention)};
  return kernels.suit(arrays[1]) ? arrays : Values{};
}

// Arrays go as they lie, so that neither a projection's output nor a cache is copied.
Values attend_with_kernel(KernelCalls& kernels, Kernel kernel, const AttentionOperands& attention,
                          const Values& arrays, const Values& like) {
  Values operands{constant(attention.scale, DType::kFloat32)};
  Dims numbers{attention.is_causal ? 1 : 0};
  for (const Value array : arrays) {
    const bool is_transposed = array.node().op == "stablehlo.transpose";
    numbers.push_back(is_transposed ? 1 : 0);
    operands.push_back(is_transposed ? by_position(array) : array);
  }
  if (const Value mask = attention.mask; mask.defined())
    operands.push_back(mask.dtype() == DType::kBool ? mask : convert(mask, DType::kFloat32));
  std::vector<Type> types;
  for (const Value model : like) types.push_back(by_position(model).type());
  Values results = kernels.call(kernel, operands, types, numbers);
  std::ranges::transform(results, results.begin(), by_position);
  return results;
}

}  // namespace

Values Rewrites::attention(const AttentionOperands& operands) {
  if (Values results = attention_of_few_queries(kernels_, operands); !results.empty()) return results;
  const Values arrays = arrays_for(kernels_, operands);
  if (arrays.empty()) return {};
  const Value rows = full(0, {DType::kFloat32, pick(operands.query.dims(), {0, 1, 2})});
  return attend_with_kernel(kernels_, Kernel::kAttention, operands, arrays, {arrays[0], rows});
}

Values Rewrites::attention_gradient(const AttentionOperands& operands, Value grad, Value result,
                                    Value logsumexp) {
  const Values arrays = arrays_for(kernels_, operands);
  if (arrays.empty()) return {};
  const Values grads =
      attend_with_kernel(kernels_, Kernel::kAttentionGradient, operands,
                         {widen(grad), arrays[0], arrays[1], arrays[2], widen(result), logsumexp}, arrays);
  return {grads[0], summed_over_groups(grads[1], operands), summed_over_groups(grads[2], operands)};
}

}  // namespace lazuli::cpu
