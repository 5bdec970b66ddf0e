// Attention, as a pair of operators of our own and as the pair that PyTorch uses on the CPU. It takes the
// back end's form, or else the blocked one if it is long, or else the plain one.
#include <cmath>

#include "hlo/sketching.h"
#include "lower/attention_block.h"
#include "lower/blocked_attention.h"
#include "lower/lowering.h"
#include "lower/padded_attention.h"

namespace lazuli::lower {
namespace {

void check_arrays(Value query, Value key, Value value) {
  only_float(query);
  require(key.dtype() == query.dtype() && value.dtype() == query.dtype(),
          "expected a query, key and value of one dtype, but got {}, {} and {}", query.dtype(), key.dtype(),
          value.dtype());
  require(
      query.rank() == 4 && key.rank() == 4 && value.rank() == 4 &&
          pick(key.dims(), {0, 1, 2}) == pick(value.dims(), {0, 1, 2}) &&
          pick(key.dims(), {0, 3}) == pick(query.dims(), {0, 3}) &&
          (key.size(1) == query.size(1) || (key.size(1) > 0 && query.size(1) % key.size(1) == 0)),
      "expected a query of the shape [batch, heads, queries, features], and a key and a value of the shapes "
      "[batch, a divisor of heads, keys, features] and [the same three, any], but got {}, {} and {}",
      query.dims(), key.dims(), value.dims());
}

AttentionOperands operands_of(Value query, Value key, Value value, Value mask, bool is_causal,
                              std::optional<double> scale) {
  check_arrays(query, key, value);
  if (mask.defined()) {
    const Dims scores = resized(query.dims(), 3, key.size(2));
    require(mask.rank() <= 4 && broadcast_shapes(mask.dims(), scores) == scores,
            "a mask of the shape {} does not broadcast to {}", mask.dims(), scores);
    require(mask.dtype() == DType::kBool || is_float(mask.dtype()),
            "expected a mask of bools or floats, but got {}", mask.dtype());
    mask = reshape(mask, join(Dims(4 - mask.rank(), 1), mask.dims()));
  }
  return {.query = query,
          .key = key,
          .value = value,
          .mask = mask,
          .is_causal = is_causal,
          .scale = scale.value_or(1 / std::sqrt(query.size(3)))};
}

// Integers with an entry for each position of x, and perhaps one row for the whole batch.
Value for_positions(std::string_view name, Value integers, Value x, const Dims& entry = {}) {
  const Dims wanted = join({x.size(0), x.size(2)}, entry);
  require(
      is_integer(integers.dtype()) && (integers.dims() == wanted || integers.dims() == resized(wanted, 0, 1)),
      "expected {} to be integers of the shape {}, but got {} of the shape {}", name, wanted,
      integers.dtype(), integers.dims());
  return integers;
}

AttentionOperands operands_of(Value query, Value key, Value value, Value mask, Value query_segments,
                              Value key_segments, Value key_ranges, Value seed, Value dropout, bool is_causal,
                              std::optional<double> scale, std::optional<double> soft_cap) {
  AttentionOperands operands = operands_of(query, key, value, mask, is_causal, scale);
  require(soft_cap.value_or(1) > 0, "soft_cap must be positive, but is {}", soft_cap.value_or(1));
  operands.soft_cap = soft_cap;
  require(query_segments.defined() == key_segments.defined(),
          "give the segments of both the queries and the keys, or neither");
  if (query_segments.defined()) {
    const DType common =
        query_segments.dtype() == key_segments.dtype() ? key_segments.dtype() : DType::kInt64;
    operands.query_segments = convert(for_positions("query_segments", query_segments, query), common);
    operands.key_segments = convert(for_positions("key_segments", key_segments, key), common);
  }
  if (key_ranges.defined()) {
    Value ranges = for_positions("key_ranges", key_ranges, query, {2});
    if (byte_width(ranges.dtype()) > 4) ranges = clamp(ranges, 0, key.size(2));
    const auto column = [&](int64_t i) {
      return reshape(convert(slice_axis(ranges, 2, i, i + 1), DType::kInt32), pick(ranges.dims(), {0, 1}));
    };
    operands.first_keys = column(0);
    operands.end_keys = column(1);
  }
  if (seed.defined()) {
    require(seed.type() == Type{DType::kInt64, {}}, "the seed must be one int64");
    operands.seed = seed;
    operands.dropout = convert(dropout, DType::kFloat32);
  }
  return operands;
}

bool is_long(const AttentionOperands& operands) {
  return is_long_attention(operands.query.size(2), operands.key.size(2));
}

// The result, and each query's largest score and sum of powers.
Values plain_attention(const AttentionOperands& operands) {
  const BlockAttention attention(operands);
  const Value top = reduce_max(attention.scores(), {3}), powers = attention.powers(top);
  const Value sums = reduce_sum(powers, {3});
  return {attention.weighted_values(powers / unreduce(select(sums == 0, 1, sums), powers.dims(), {3})), top,
          sums};
}

// The result, the logsumexp, and what the weights that follow from that must be multiplied by. That is 1
// unless all of a query's scores are so low that the logarithm is lost beside them, as under a mask of the
// lowest float. Vendors' kernels neglect it, as PyTorch's fused ones do.
Values attend(const AttentionOperands& operands, bool may_use_kernel = true) {
  constexpr double kLeastLoss = 0x1p-10;
  if (is_sketching() && !operands.seed.defined())
    return sketch_attention(operands,
                            [=](const AttentionOperands& padded) { return attend(padded, may_use_kernel); });
  const DType dtype = operands.query.dtype();
  if (const Values own = may_use_kernel ? rewrites().attention(operands) : Values{}; !own.empty())
    return {convert(own[0], dtype), own[1], full(1, own[1].type())};
  const Values parts = is_long(operands) ? blocked_attention(operands) : plain_attention(operands);
  const Value top = parts[1], logarithm = log(parts[2]), logsumexp = top + logarithm;
  const Value lost = logarithm - (logsumexp - top);
  return {convert(parts[0], dtype), logsumexp, select(abs(lost) > kLeastLoss, exp(-lost), 1)};
}

// Those of the query, key, value and mask. Weights that add up to 1 give an offset that owes nothing to the
// result's rounding.
Values gradients(const AttentionOperands& operands, Value grad, Value of_logsumexp, Value result,
                 Value logsumexp, bool gives_mask, bool trusts_weights) {
  const Value query = operands.query;
  const Type of_result{query.dtype(), resized(query.dims(), 3, operands.value.size(3))};
  const Type of_queries{widened(query.dtype()), pick(query.dims(), {0, 1, 2})};
  require(grad.type() == of_result && result.type() == of_result && logsumexp.type() == of_queries &&
              (!of_logsumexp.defined() || of_logsumexp.type() == of_queries),
          "the gradient, the result or the logsumexp does not suit a query of shape {}", query.dims());
  if (is_sketching() && !operands.seed.defined() && !gives_mask) {
    return sketch_attention_gradient(operands, {grad, of_logsumexp, result, logsumexp},
                                     [=](const AttentionOperands& padded, const Values& rows) {
                                       return gradients(padded, rows[0], rows[1], rows[2], rows[3],
                                                        /*gives_mask=*/false, trusts_weights);
                                     });
  }
  Values grads;
  if (!gives_mask && !of_logsumexp.defined())
    grads = rewrites().attention_gradient(operands, grad, result, logsumexp);
  if (grads.empty() && is_long(operands))
    grads = blocked_attention_gradient(operands, grad, result, logsumexp, of_logsumexp, gives_mask);
  if (grads.empty()) {
    const Value offset = trusts_weights ? Value() : reduce_sum(widen(grad) * widen(result), {3});
    grads = BlockAttention(operands).gradients(widen(grad), logsumexp, offset, of_logsumexp);
    if (gives_mask) grads[3] = sum_to_mask(grads[3], operands.mask);
  }
  return {convert(grads[0], query.dtype()), convert(grads[1], query.dtype()),
          convert(grads[2], query.dtype()), gives_mask ? convert(grads[3], operands.mask.dtype()) : Value()};
}

Values attention_forward(Value query, Value key, Value value, Value mask, Value query_segments,
                         Value key_segments, Value key_ranges, Value seed, Scalar dropout, bool is_causal,
                         std::optional<double> scale, std::optional<double> soft_cap, bool gives_mask) {
  return attend(operands_of(query, key, value, mask, query_segments, key_segments, key_ranges, seed, dropout,
                            is_causal, scale, soft_cap),
                /*may_use_kernel=*/!gives_mask);
}
LOWER_AS("lazuli::attention_forward", attention_forward, Matmuls::kSome);

Values attention_backward(Value query, Value key, Value value, Value mask, Value query_segments,
                          Value key_segments, Value key_ranges, Value seed, Scalar dropout, bool is_causal,
                          std::optional<double> scale, std::optional<double> soft_cap, bool gives_mask,
                          Value result, Value logsumexp, Value grad, Value of_logsumexp) {
  require(!gives_mask || (mask.defined() && is_float(mask.dtype())), "only a mask of floats has a gradient");
  Values grads = gradients(operands_of(query, key, value, mask, query_segments, key_segments, key_ranges,
                                       seed, dropout, is_causal, scale, soft_cap),
                           grad, of_logsumexp, result, logsumexp, gives_mask,
                           /*trusts_weights=*/!mask.defined() || !is_float(mask.dtype()));
  if (gives_mask) grads[3] = reshape(grads[3], mask.dims());
  return grads;
}
LOWER_AS("lazuli::attention_backward", attention_backward, Matmuls::kSome);

Value attention_kept(Value seed, Scalar dropout, const Dims& dims) {
  require(dims.size() == 4, "expected the four sizes of the scores, but got {}", dims);
  const Value chance = convert(dropout, DType::kFloat32);
  return is_long_attention(dims[2], dims[3]) ? blocks_kept_by_dropout(seed, chance, dims)
                                             : kept_by_dropout(seed, chance, {}, dims);
}
LOWER_AS("lazuli::attention_kept", attention_kept, Strides::kContiguous);

AttentionOperands operands_on_cpu(Value query, Value key, Value value, double dropout, bool is_causal,
                                  Value mask, std::optional<double> scale) {
  require(dropout == 0, "does not support dropout");
  require(!mask.defined() || only_float(mask).rank() == 2 || mask.rank() == 4,
          "expected a mask of two or four dimensions");
  return operands_of(query, key, value, mask, is_causal, scale);
}

Values forward_on_cpu(Value query, Value key, Value value, double dropout, bool is_causal, Value mask,
                      std::optional<double> scale) {
  Values results = attend(operands_on_cpu(query, key, value, dropout, is_causal, mask, scale));
  // For a query that sees no key, PyTorch's logsumexp is 0.
  if (mask.defined()) results[1] = select(results[1] == lowest(results[1].dtype()), 0, results[1]);
  return {results[0], results[1]};
}
LOWER_AS("_scaled_dot_product_flash_attention_for_cpu", forward_on_cpu, Strides::kLikeFirst, Matmuls::kSome);

Values backward_on_cpu(Value grad, Value query, Value key, Value value, Value result, Value logsumexp,
                       double dropout, bool is_causal, Value mask, std::optional<double> scale) {
  Values grads = gradients(operands_on_cpu(query, key, value, dropout, is_causal, mask, scale), grad, {},
                           result, logsumexp, /*gives_mask=*/false, /*trusts_weights=*/true);
  grads.pop_back();
  return grads;
}
LOWER_AS("_scaled_dot_product_flash_attention_for_cpu_backward", backward_on_cpu, Strides::kLikeFirst,
         Matmuls::kSome);

}  // namespace
}  // namespace lazuli::lower
