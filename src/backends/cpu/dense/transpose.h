// Transposing floats. See vectors.h for why each source has its own copy.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace lazuli::cpu {
namespace {

using Eight = float __attribute__((vector_size(32), aligned(4), may_alias));

[[gnu::always_inline]] inline void transpose_block(const float* from, int64_t from_stride, float* to,
                                                   int64_t to_stride) {
  Eight rows[8], pairs[8],
      quads[8];  // NOLINT(*-avoid-c-arrays): a template would drop the type's attributes.
  for (int i = 0; i < 8; ++i) rows[i] = *reinterpret_cast<const Eight*>(from + i * from_stride);
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = __builtin_shufflevector(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    pairs[i + 1] = __builtin_shufflevector(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  for (const int i : {0, 1, 4, 5}) {
    const int first = i / 4 * 4 + i % 2 * 2;
    quads[first] = __builtin_shufflevector(pairs[i], pairs[i + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    quads[first + 1] = __builtin_shufflevector(pairs[i], pairs[i + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
  for (int i = 0; i < 4; ++i) {
    *reinterpret_cast<Eight*>(to + i * to_stride) =
        __builtin_shufflevector(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    *reinterpret_cast<Eight*>(to + (i + 4) * to_stride) =
        __builtin_shufflevector(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

// `from` has these rows and columns.
inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                      int64_t to_stride) {
  const int64_t whole_rows = rows / 8 * 8, whole_columns = columns / 8 * 8;
  for (int64_t i = 0; i < whole_rows; i += 8) {
    for (int64_t j = 0; j < whole_columns; j += 8)
      transpose_block(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j)
      to[j * to_stride + i] = from[i * from_stride + j];
  }
}

}  // namespace
}  // namespace lazuli::cpu
