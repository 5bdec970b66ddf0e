// Attention in a loop over blocks of the scores, so that its memory is linear in the length (Rabe and Staats,
// 2021). Blocks in which no query sees a key are skipped.
#pragma once

#include "hlo/rewrites.h"

namespace lazuli::lower {

// Up to this many scores for each head, or with fewer queries or keys than a block has, the plain form is
// used.
constexpr int64_t kMostPlainScores = int64_t{1024} * 1024;
constexpr int64_t kShortestBlock = 128;

// Also for symbolic sizes.
template <typename Size>
bool is_long_attention(const Size& queries, const Size& keys) {
  return queries * keys > kMostPlainScores && queries >= kShortestBlock && keys >= kShortestBlock;
}

// The result, and each query's largest score and sum of powers, all widened.
hlo::Values blocked_attention(const hlo::AttentionOperands& operands);

// Those of the query, key and value, and then of the mask if that is wanted.
hlo::Values blocked_attention_gradient(const hlo::AttentionOperands& operands, hlo::Value grad,
                                       hlo::Value result, hlo::Value logsumexp, hlo::Value of_logsumexp,
                                       bool gives_mask);

// Whether the blocked form's dropout keeps each of the weights, which have the shape `dims`.
hlo::Value blocks_kept_by_dropout(hlo::Value seed, hlo::Value dropout, const hlo::Dims& dims);

}  // namespace lazuli::lower
