#include "lower/attention_block.h"

#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "hlo/structured.h"
#include "hlo/target.h"
#include "lower/random.h"

namespace lazuli::lower {
namespace {

constexpr int64_t kHeadAxis = 1, kQueryAxis = 2, kKeyAxis = 3;

// The heads that share a key become an axis of their own, so that no key is repeated.
Value in_key_groups(Value x, int64_t key_heads) {
  if (x.size(kHeadAxis) == key_heads) return x;
  return reshape(x, {x.size(0), key_heads, x.size(kHeadAxis) / key_heads, x.size(2), x.size(3)});
}

// For a back end's own matmul, the queries that share a key are the rows of one matrix.
Value queries_as_rows(Value x, int64_t key_heads) {
  return reshape(x, {x.size(0), key_heads, x.size(kHeadAxis) / key_heads * x.size(2), x.size(3)});
}

Value heads_transposed(Value x) { return transpose(x, {0, 1, 3, 2}); }

// Sums over the last axis of x, which has the queries' heads, and `axis` of y, which has the keys'.
Value for_each_query(Value x, Value y, int64_t axis) {
  Value result = x.numel() == 0 ? Value()
                                : rewrites().matmul(queries_as_rows(x, y.size(kHeadAxis)),
                                                    axis == 3 ? heads_transposed(y) : y, {});
  if (!result.defined()) {
    const Value groups = in_key_groups(x, y.size(kHeadAxis));
    result = dot_general(groups, y, {{groups.rank() - 1}, {0, 1}}, {{axis}, {0, 1}});
  }
  return reshape(result, resized(x.dims(), 3, result.size(-1)));
}

// Sums over all the queries that share a key.
Value for_each_key(Value x, Value y, int64_t key_heads) {
  if (x.numel() > 0) {
    const Value own =
        rewrites().matmul(heads_transposed(queries_as_rows(x, key_heads)), queries_as_rows(y, key_heads), {});
    if (own.defined()) return own;
  }
  const Value groups = in_key_groups(x, key_heads);
  const DotAxes axes{range(2, groups.rank() - 1), {0, 1}};
  return dot_general(groups, in_key_groups(y, key_heads), axes, axes);
}

Value spread_over_keys(Value of_queries, const Dims& dims) { return unreduce(of_queries, dims, {kKeyAxis}); }

}  // namespace

Value part_of(Value x, int64_t axis, const Span& span) {
  if (!span.start.defined() || x.size(axis) == 1) return x;
  Values starts(x.rank(), constant(int64_t{0}, DType::kInt32));
  starts[axis] = span.start;
  return dynamic_slice(x, starts, resized(x.dims(), axis, span.size));
}

Value kept_by_dropout(Value seed, Value dropout, const Block& block, const Dims& dims) {
  const Value key = block.number.defined() ? seed + convert(block.number, seed.dtype()) : seed;
  return unit_uniform(key, {DType::kFloat32, dims}) >= dropout;
}

BlockAttention::BlockAttention(const AttentionOperands& whole, const Block& block, Value mask)
    : dtype_(whole.query.dtype()),
      query_(widen(part_of(whole.query, 2, block.queries))),
      key_(widen(part_of(whole.key, 2, block.keys))),
      value_(widen(part_of(whole.value, 2, block.keys))),
      scale_(constant(whole.scale, query_.dtype())),
      scores_(for_each_query(query_, key_, 3) * scale_) {
  if (whole.soft_cap) {
    capped_ = tanh(scores_ / *whole.soft_cap);
    scores_ = capped_ * *whole.soft_cap;
  }
  const Value hidden = lowest(scores_.dtype());
  if (mask.defined()) {
    scores_ = mask.dtype() == DType::kBool ? select(mask, scores_, hidden)
                                           : scores_ + convert(mask, scores_.dtype());
  }
  if (const Value seen = visible(whole, block); seen.defined()) scores_ = select(seen, scores_, hidden);
  if (whole.seed.defined()) {
    const Value factor = convert(select(whole.dropout == 1, 0.0, 1 / (1 - whole.dropout)), scores_.dtype());
    survivors_ = select(kept_by_dropout(whole.seed, whole.dropout, block, scores_.dims()), factor, 0);
  }
}

Value BlockAttention::visible(const AttentionOperands& whole, const Block& block) const {
  Value all;
  const auto need = [&](Value condition) { all = all.defined() ? all & condition : condition; };
  const auto positions_of = [&](const Span& span, int64_t axis) {
    const Value inside = iota({DType::kInt32, scores_.dims()}, axis);
    if (!span.start.defined()) return inside;
    const Value positions = inside + span.start;
    if (span.own_start.defined()) need(positions >= span.own_start);
    return positions;
  };
  const Value queries = positions_of(block.queries, kQueryAxis), keys = positions_of(block.keys, kKeyAxis);
  const auto on_axis = [&](Value x, int64_t axis, const Span& span) {
    return broadcast_in_dim(part_of(x, 1, span), scores_.dims(), {0, axis});
  };
  if (whole.is_causal) need(keys <= queries);
  if (whole.query_segments.defined())
    need(on_axis(whole.query_segments, kQueryAxis, block.queries) ==
         on_axis(whole.key_segments, kKeyAxis, block.keys));
  if (whole.first_keys.defined()) {
    need(keys >= on_axis(whole.first_keys, kQueryAxis, block.queries));
    need(keys < on_axis(whole.end_keys, kQueryAxis, block.queries));
  }
  return all;
}

Value BlockAttention::dropped(Value weights) const {
  return survivors_.defined() ? weights * survivors_ : weights;
}

// An operand of a matmul that was computed in float32. Fused kernels round it likewise.
Value BlockAttention::rounded(Value x) const {
  return is_16_bit_float(dtype_) && target().has.narrow_matmuls ? widen(convert(x, dtype_)) : x;
}

Value BlockAttention::powers(Value shift) const {
  return exp(scores_ - spread_over_keys(select(shift == lowest(shift.dtype()), 0, shift), scores_.dims()));
}

Value BlockAttention::weighted_values(Value weights) const {
  return for_each_query(rounded(dropped(weights)), value_, 2);
}

Values BlockAttention::gradients(Value grad, Value logsumexp, Value offset, Value of_logsumexp) const {
  const Value weights = powers(logsumexp), of_weights = dropped(for_each_query(grad, value_, 3));
  if (!offset.defined()) {
    // The weights miss a total of 1 by the logsumexp's rounding. Left in the offset, that would swamp the
    // gradients of a query that one key dominates.
    const Value total = reduce_sum(weights, {kKeyAxis});
    offset = reduce_sum(weights * of_weights, {kKeyAxis}) / select(total == 0, 1, total);
  }
  if (of_logsumexp.defined()) offset = offset - of_logsumexp;
  const Value of_scores = weights * (of_weights - spread_over_keys(offset, scores_.dims()));
  const Value of_products =
      rounded((capped_.defined() ? of_scores * (1 - capped_ * capped_) : of_scores) * scale_);
  const int64_t key_heads = key_.size(kHeadAxis);
  return {for_each_query(of_products, key_, 2), for_each_key(of_products, query_, key_heads),
          for_each_key(rounded(dropped(weights)), grad, key_heads), of_scores};
}

Value sum_to_mask(Value of_scores, Value mask) {
  Dims axes = range(0, mask.rank());
  std::erase_if(axes, [&](int64_t axis) { return mask.size(axis) != 1; });
  return reshape(reduce_sum(of_scores, axes), ones_at(of_scores.dims(), axes));
}

}  // namespace lazuli::lower
