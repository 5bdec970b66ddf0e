// The routines that a program may call. Arrays are float32 and row-major unless it says otherwise, and
// `numbers` are a call's integer attributes.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace lazuli::cpu {

enum class Kernel : uint8_t {
  // x, y and maybe a bias for each column. Numbers: whether x, and y, is stored with its last two axes
  // swapped. They may all be bfloat16.
  kMatmul,
  // Likewise, and then int32 bounds: where each group begins, and where the last ends.
  kGroupedRows,  // x, a matrix for each group -> each row times its group's matrix, or zeros
  kGroupedSums,  // x, y -> for each group, its columns of x times its rows of y
  // x, weights, and those that there are of scales, zeros and a bias. Numbers: whether the weights are
  // transposed, their Scaling, the length of a group, and whether to multiply in bfloat16. See
  // streaming/loops.h for the formats. The result is float32 or bfloat16, or for an x of int8, int32.
  kFewRowsMatmul,
  // Images and filters have their channels last. Numbers: the groups, then the strides, padding and
  // dilations. With one group, they may all be bfloat16.
  kConvolution,     // x, filter and maybe a bias -> y
  kInputGradient,   // gradient, filter -> x's
  kFilterGradient,  // gradient, x -> the filter's
  // The first operand is the scale, and a mask may come last. Numbers: whether it is causal, and then for
  // each array of four axes before the mask whether it is [batch, position, head, feature], as the results
  // are.
  kAttention,          // query, key, value -> result, logsumexp
  kAttentionGradient,  // gradient, query, key, value, result, logsumexp -> the query's, key's and value's
  // The scale, query, key, value, and maybe a mask with an entry for each key -> result, logsumexp. The
  // arrays may be bfloat16, and heads may share keys. Numbers: whether the key, and the value, is
  // [batch, position, head, feature].
  kFewQueriesAttention,
  // Over the rows of a matrix.
  kLayerNorm,          // x, weight, bias, epsilon -> y, mean, 1 / deviation
  kLayerNormGradient,  // gradient, x, mean, 1 / deviation, weight -> x's, the weight's, the bias's
  kArgmax,             // x, which may be bfloat16 -> int64 positions
  kSumsOfSquares,      // Its x may be bfloat16 too.
  // Over the columns of a matrix, or of each in a stack, which may be bfloat16.
  kColumnSums,     // x -> its sums; or x, y, center -> those, and the sums of x * (y - center)
  kColumnMoments,  // x -> mean, variance
  // The parameters, means and squares, which it updates in place; the gradients; and the two tables of
  // adam.cpp.
  kAdam,
  // x of any dtype, which it updates in place; int64 positions; and a slice for each. Numbers: the axis.
  kReplaceSlices,
  kRandomBits,  // A uint64 key -> unsigned words of 32 or 64 bits.
  // LAPACK's routines, in any of its dtypes. hlo/rewrites.h gives the operands and results, and the numbers
  // are the options there. The first has one more: whether A is stored with its last two axes swapped.
  kTrsm,
  kPotrf,
  kGetrf,
  kGeqrf,
  kOrgqr,
  kOrmqr,
  kSyevd,
  kGesdd,
};

constexpr auto kKernelTargets = std::to_array<std::string_view>({"lazuli_matmul",
                                                                 "lazuli_grouped_rows",
                                                                 "lazuli_grouped_sums",
                                                                 "lazuli_few_rows_matmul",
                                                                 "lazuli_convolution",
                                                                 "lazuli_input_gradient",
                                                                 "lazuli_filter_gradient",
                                                                 "lazuli_attention",
                                                                 "lazuli_attention_gradient",
                                                                 "lazuli_few_queries_attention",
                                                                 "lazuli_layer_norm",
                                                                 "lazuli_layer_norm_gradient",
                                                                 "lazuli_argmax",
                                                                 "lazuli_sums_of_squares",
                                                                 "lazuli_column_sums",
                                                                 "lazuli_column_moments",
                                                                 "lazuli_adam",
                                                                 "lazuli_replace_slices",
                                                                 "lazuli_random_bits",
                                                                 "lazuli_trsm",
                                                                 "lazuli_potrf",
                                                                 "lazuli_getrf",
                                                                 "lazuli_geqrf",
                                                                 "lazuli_orgqr",
                                                                 "lazuli_ormqr",
                                                                 "lazuli_syevd",
                                                                 "lazuli_gesdd"});

// Its handler gets the encoded collective as its numbers.
constexpr std::string_view kCollectiveCallTarget = "lazuli_collective";

}  // namespace lazuli::cpu
