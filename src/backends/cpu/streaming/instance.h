// The loops for the instructions of the source that includes this.
#pragma once

#include "backends/cpu/streaming/by_columns.h"
#include "backends/cpu/streaming/by_rows.h"
#include "backends/cpu/streaming/row_reductions.h"
#include "backends/cpu/streaming/softmax.h"

namespace lazuli::cpu::streaming {
namespace {

template <typename Terms>
void multiply(const float* packed, int64_t count, const Weights& weights, int64_t first, int64_t end,
              float* sums, int64_t sums_stride) {
  const auto run = [&](auto* loop) { loop(packed, count, weights, first, end, sums, sums_stride); };
  if (weights.values.format == Format::kInt4) return run(multiply_by_rows<Terms, Nibbles>);
  if constexpr (Terms::kTerms == 1) {
    if (weights.is_transposed && weights.scaling != Scaling::kNone) {
      return run(weights.scaling == Scaling::kScale ? multiply_by_columns<Terms, Scaling::kScale, int8_t>
                                                    : multiply_by_columns<Terms, Scaling::kOffset, int8_t>);
    }
  }
  with_elements(weights.values, [&]<typename Element>(const Element* /*values*/) {
    if constexpr (kTakes<Terms, Element>)
      run(weights.is_transposed ? multiply_by_columns<Terms, Scaling::kNone, Element>
                                : multiply_by_rows<Terms, Element>);
  });
}

inline void finish(float* sums, int64_t count, Numbers bias, int64_t first, void* result, Format format) {
  if (bias.data != nullptr) {
    with_elements(bias, [&](const auto* terms) {
      for (int64_t i = 0; i < count; i += kLanes)
        store(sums + i, load(sums + i) + widened(terms + first + i, count - i));
    });
  }
  if (format == Format::kFloat32) return static_cast<void>(__builtin_memcpy(result, sums, 4 * count));
  auto* const halves = static_cast<BFloat16*>(result);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(halves + i, narrowed(load(sums + i)));
  if (i == count) return;
  const Halves rest = narrowed(load(sums + i));
  __builtin_memcpy(halves + i, &rest, 2 * (count - i));
}

template <typename Terms>
constexpr Loops kLoopsOf{pack<Terms>, multiply<Terms>, finish, softmax, position_of_maximum, sum_of_squares};

}  // namespace
}  // namespace lazuli::cpu::streaming
