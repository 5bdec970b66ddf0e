// Attention without dropout, as the pair of operators that PyTorch uses for it on the CPU.
#include <algorithm>
#include <cmath>

#include "hlo/kernel.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

// Operands are [batch, head, position, feature].
struct Attention {
  Attention(Value query, Value key, Value value, double dropout, bool is_causal, Value mask,
            std::optional<double> scale)
      : query(widen(only_float(query))), key(widen(key)), value(widen(value)), is_causal(is_causal) {
    require(query.rank() == 4 && key.rank() == 4 && key.type() == value.type() &&
                key.dtype() == query.dtype() && resized(key.dims(), 2, query.size(2)) == query.dims(),
            "expected a query, key and value of one dtype and four dimensions, which differ only in length, "
            "but got {}, {} and {}",
            query.dims(), key.dims(), value.dims());
    require(dropout == 0, "does not support dropout");
    this->scale = constant(scale.value_or(1 / std::sqrt(query.size(3))), this->query.dtype());
    if (!mask.defined()) return;
    require(mask.rank() == 2 || mask.rank() == 4, "expected a mask of two or four dimensions, but got {}",
            mask.dims());
    broadcast_to(only_float(mask), resized(query.dims(), 3, key.size(2)));
    this->mask = convert(reshape(mask, join(Dims(4 - mask.rank(), 1), mask.dims())), this->query.dtype());
  }

  // Sums over one axis of each, within each head.
  static Value multiply(Value x, int64_t x_axis, Value y, int64_t y_axis) {
    return dot_general(x, y, {{x_axis}, {0, 1}}, {{y_axis}, {0, 1}});
  }

  Value scores() const {
    Value all = multiply(query, 3, key, 3) * scale;
    if (mask.defined()) all = all + mask;
    const Type positions{DType::kInt32, all.dims()};
    return is_causal ? select(iota(positions, 3) <= iota(positions, 2), all, lowest(all.dtype())) : all;
  }

  bool suits() const { return suits_kernel(key) && query.numel() > 0; }

  // Arrays go as they lie, so that neither a projection's output nor a cache is copied.
  Values with_kernel(Kernel kernel, const Values& arrays, const Values& like) const {
    Values operands{scale};
    Dims numbers{is_causal ? 1 : 0};
    const auto by_position = [](Value x) {
      return transpose(x, x.rank() == 4 ? Dims{0, 2, 1, 3} : Dims{0, 2, 1});
    };
    for (const Value array : arrays) {
      const bool is_transposed = array.node().op == "stablehlo.transpose";
      numbers.push_back(is_transposed ? 1 : 0);
      operands.push_back(is_transposed ? by_position(array) : array);
    }
    if (mask.defined()) operands.push_back(mask);
    std::vector<Type> types;
    for (const Value model : like) types.push_back(by_position(model).type());
    Values results = call_kernel(kernel, operands, types, numbers);
    std::ranges::transform(results, results.begin(), by_position);
    return results;
  }

  Value query, key, value, mask, scale;
  bool is_causal;
};

Value spread(Value x, Value scores) { return unreduce(x, scores.dims(), {3}); }

// A query that sees no key gives zeros.
Values forward(Value query, Value key, Value value, double dropout, bool is_causal, Value mask,
               std::optional<double> scale) {
  const Attention attention(query, key, value, dropout, is_causal, mask, scale);
  Values results;
  if (attention.suits()) {
    const Value rows = full(0, {DType::kFloat32, pick(query.dims(), {0, 1, 2})});
    results = attention.with_kernel(Kernel::kAttention, {attention.query, attention.key, attention.value},
                                    {attention.query, rows});
  } else {
    const Value scores = attention.scores(), top = reduce_max(scores, {3});
    const Value shift = select(top == lowest(top.dtype()), 0, top),
                powers = exp(scores - spread(shift, scores));
    const Value sums = reduce_sum(powers, {3}), total = select(sums == 0, 1, sums);
    results = {Attention::multiply(powers / spread(total, scores), 3, attention.value, 2),
               shift + log(total)};
  }
  return {convert(results[0], query.dtype()), results[1]};
}
LOWER_AS("_scaled_dot_product_flash_attention_for_cpu", forward, Strides::kLikeFirst);

Values backward(Value grad, Value query, Value key, Value value, Value result, Value logsumexp,
                double dropout, bool is_causal, Value mask, std::optional<double> scale) {
  const Attention attention(query, key, value, dropout, is_causal, mask, scale);
  const Values inputs{attention.query, attention.key, attention.value};
  require(grad.type() == query.type() && result.type() == query.type() &&
              logsumexp.type() == Type{inputs[0].dtype(), pick(query.dims(), {0, 1, 2})},
          "the gradient, the result or the logsumexp does not suit a query of shape {}", query.dims());
  grad = widen(grad);
  Values grads;
  if (attention.suits()) {
    grads = attention.with_kernel(Kernel::kAttentionGradient,
                                  {grad, inputs[0], inputs[1], inputs[2], widen(result), logsumexp}, inputs);
  } else {
    const Value scores = attention.scores(), weights = exp(scores - spread(logsumexp, scores));
    const Value of_weights = Attention::multiply(grad, 3, attention.value, 3);
    const Value of_scores =
        weights * (of_weights - spread(reduce_sum(weights * of_weights, {3}), scores)) * attention.scale;
    grads = {Attention::multiply(of_scores, 3, attention.key, 2),
             Attention::multiply(of_scores, 2, attention.query, 2), Attention::multiply(weights, 2, grad, 2)};
  }
  for (Value& each : grads) each = convert(each, query.dtype());
  return grads;
}
LOWER_AS("_scaled_dot_product_flash_attention_for_cpu_backward", backward, Strides::kLikeFirst);

}  // namespace
}  // namespace lazuli::lower
