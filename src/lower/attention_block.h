// The arithmetic of attention between some of the queries and some of the keys. The plain form is one block.
#pragma once

#include "hlo/rewrites.h"
#include "lower/common.h"

namespace lazuli::lower {

// The positions from `own_start` to `start + size`. The last span of an axis starts early, so that it is as
// long as the others and nothing need be padded. The default is a whole axis.
struct Span {
  Value start, own_start;
  int64_t size = 0;
};

struct Block {
  Span queries, keys;
  Value number;  // Undefined for a lone block.
};

// An axis of size 1 is broadcast, and so stays as it is.
Value part_of(Value x, int64_t axis, const Span& span);

// Whether dropout keeps each weight of the block.
Value kept_by_dropout(Value seed, Value dropout, const Block& block, const Dims& dims);

// Its arguments and results are the block's parts, and are widened.
class BlockAttention {
 public:
  // It reads `mask`, which is the block's part, and not that of `whole`.
  BlockAttention(const AttentionOperands& whole, const Block& block, Value mask);
  explicit BlockAttention(const AttentionOperands& whole) : BlockAttention(whole, {}, whole.mask) {}

  // -inf where a query does not see a key.
  Value scores() const { return scores_; }

  // exp(scores - shift), with a shift for each query. One of -inf gives zeros.
  Value powers(Value shift) const;

  Value weighted_values(Value weights) const;

  // Those of the query, key, value and scores. Each query's `offset` is the mean, under its weights, of their
  // gradients; a lone block needs none. `of_logsumexp` may be undefined too.
  Values gradients(Value grad, Value logsumexp, Value offset, Value of_logsumexp) const;

 private:
  Value visible(const AttentionOperands& whole, const Block& block) const;
  Value dropped(Value weights) const;
  Value rounded(Value x) const;

  DType dtype_;
  Value query_, key_, value_, scale_, scores_;
  Value capped_;     // The scores' tanh, with a soft cap.
  Value survivors_;  // 0 or 1 / (1 - p), with dropout.
};

// From the gradient of the scores.
Value sum_to_mask(Value of_scores, Value mask);

}  // namespace lazuli::lower
