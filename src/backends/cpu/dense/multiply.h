// A product, in tiles of the result that stay in registers.
#pragma once

#include "backends/cpu/dense/loops.h"
#include "backends/cpu/vectors.h"

namespace lazuli::cpu::dense {
namespace {

constexpr int kVectorsAtOnce = kRegisters / 8;

// Only the last vector may reach beyond the result.
template <int kRows, int kVectors>
[[gnu::noinline]] void multiply_tile(const Product& product, int64_t row, int64_t column) {
  const int64_t down = product.x_down, across = product.x_across, y_stride = product.y.stride;
  const float *x = product.x + row * down, *y = product.y.data + column;
  float* const result = product.result.data + row * product.result.stride + column;
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors * kLanes; j += kWidestVector)
      __builtin_prefetch(result + i * product.result.stride + j, 1);
  }
  Floats sums[kRows][kVectors]{};
#pragma GCC unroll 2
  for (int64_t k = product.depth; k > 0; --k, x += across, y += y_stride) {
    Floats terms[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) terms[j] = in_register(load(y + j * kLanes));
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Floats factor = spread(x[i * down]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * terms[j];
    }
  }
  const int64_t last = least(product.columns - column - (kVectors - 1) * kLanes, kLanes),
                stride = product.result.stride;
  const Rows<const float> addend = product.addend;
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const int64_t count = j == kVectors - 1 ? last : kLanes;
      Floats sum = sums[i][j];
      if (addend.data != nullptr)
        sum += load_first(addend.data + (row + i) * addend.stride + column + j * kLanes, count);
      store_first(result + i * stride + j * kLanes, sum, count);
    }
  }
}

template <int kRows, int kVectors = kVectorsAtOnce>
inline void multiply_band(const Product& product, int64_t row, int64_t column = 0) {
  for (; product.columns - column > (kVectors - 1) * kLanes; column += kVectors * kLanes)
    multiply_tile<kRows, kVectors>(product, row, column);
  if constexpr (kVectors > 1) multiply_band<kRows, kVectors - 1>(product, row, column);
}

inline void multiply(const Product& product) {
  int64_t row = 0;
  // Two bands of 4 are faster than one of 6 and one of 2.
  for (; product.rows - row >= kRowsAtOnce && product.rows - row != 8; row += kRowsAtOnce)
    multiply_band<kRowsAtOnce>(product, row);
  for (; product.rows - row >= 4; row += 4) multiply_band<4>(product, row);
  for (; product.rows - row >= 2; row += 2) multiply_band<2>(product, row);
  if (row < product.rows) multiply_band<1>(product, row);
}

}  // namespace
}  // namespace lazuli::cpu::dense
