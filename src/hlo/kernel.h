// Calls from a program to the routines in src/kernels. Each has a plain form too, for other plugins, export
// and most shardings. Arrays are float32 and row-major unless it says otherwise, and `numbers` are a call's
// integer attributes.
#pragma once

#include <array>
#include <atomic>
#include <string_view>

#include "hlo/builder.h"

namespace lazuli::hlo {

enum class Kernel : uint8_t {
  // x, y and maybe a bias for each column. Numbers: whether x, and y, is stored with its last two axes
  // swapped. They may all be bfloat16.
  kMatmul,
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
  // Over the rows of a matrix.
  kLayerNorm,          // x, weight, bias, epsilon -> y, mean, 1 / deviation
  kLayerNormGradient,  // gradient, x, mean, 1 / deviation, weight -> x's, the weight's, the bias's
  kSoftmax,            // Numbers: whether to give the logarithm.
  // Over the columns of a matrix, which may be bfloat16.
  kColumnSums,     // x -> its sums; or x, y, center -> those, and the sums of x * (y - center)
  kColumnMoments,  // x -> mean, variance
  // The parameters, means and squares, which it updates in place; the gradients; and the two tables of
  // adam.cpp.
  kAdam,
  kRandomBits,  // A uint64 key -> unsigned words of 32 or 64 bits.
};

constexpr auto kKernelTargets = std::to_array<std::string_view>(
    {"lazuli_matmul", "lazuli_convolution", "lazuli_input_gradient", "lazuli_filter_gradient",
     "lazuli_attention", "lazuli_attention_gradient", "lazuli_layer_norm", "lazuli_layer_norm_gradient",
     "lazuli_softmax", "lazuli_column_sums", "lazuli_column_moments", "lazuli_adam", "lazuli_random_bits"});

// A call costs more than it saves on a smaller array.
constexpr int64_t kFewestKernelElements = 2048;

// The kernels for columns fill no vector with fewer.
constexpr int64_t kNarrowestColumns = 8;

// Whether the programs to come may call kernels: on our own CPU plugin, unless LAZULI_KERNELS=0.
inline std::atomic<bool> kernels_are_on = false;

// Whether the program that is being built may, on any arrays. A partitioned one may not.
bool has_kernels();

// Whether it may, or else each device may on its own part of x's first axis.
bool has_kernels_for(Value x);

// Whether that holds, and x is float32 and large enough.
bool suits_kernel(Value x);

// What a kernel multiplies arrays of this dtype in: bfloat16 where the processor has instructions for it.
DType product_dtype(DType dtype);

// What x was widened from, if that is bfloat16, and else x. A kernel that reads both then needs no wide copy.
Value unwidened(Value x);

// The first `in_place` results take the memory of the operands at their positions.
Values call_kernel(Kernel kernel, const Values& operands, const std::vector<Type>& results,
                   const Dims& numbers = {}, size_t in_place = 0);

// The attributes of any call through XLA's foreign function interface.
std::string foreign_call_attributes(std::string_view target, const Dims& numbers, const Values& operands,
                                    const std::vector<Type>& results, size_t in_place);

}  // namespace lazuli::hlo
