// The loops that multiply a few rows by a large matrix. They read the matrix once, as it is stored, and widen
// or dequantize it in registers.
//
// They are compiled once for each set of instructions, by the sources of those names. See vectors.h.
#pragma once

#include <cstdint>

namespace lazuli::cpu::streaming {

enum class Format : uint8_t { kFloat32, kBFloat16, kInt8, kInt4 };

struct Numbers {
  const void* data = nullptr;
  Format format = Format::kFloat32;
};

// How an integer q becomes a weight.
enum class Scaling : uint8_t {
  kNone,
  kScale,      // q * scale
  kZeroPoint,  // (q - zero) * scale
  kOffset,     // q * scale - zero
  kPaired,     // (q - 8) * scale + zero, where each scale is followed by its zero.
};

// Every group's length is a multiple of this.
constexpr int64_t kShortestGroup = 16;

// A matrix of depth x columns. One of int4 lies in panels, [columns / (2 * stride), depth, stride], with
// column j of a panel in the low half of byte j, and column j + stride in the high half.
struct Weights {
  Numbers values;
  int64_t depth, columns;
  int64_t stride;  // Between rows, or between columns if it is transposed.
  bool is_transposed;
  // Integers may have scales and zeros, [depth / group, columns], which are transposed as they are.
  Scaling scaling = Scaling::kNone;
  int64_t group = 0;
  Numbers scales, zeros;
};

// Packed rows are filled up to a multiple of kBand rows and kRun numbers.
constexpr int64_t kBand = 8, kRun = 128;
// Sums have room for a multiple of kBand rows and kStrip columns.
constexpr int64_t kStrip = 64;

struct Loops {
  // Lays `count` rows out for `multiply`.
  void (*pack)(Numbers rows, int64_t count, int64_t depth, int64_t stride, float* packed);

  // The products with the columns from `first`, which is a multiple of kStrip, to `end`.
  void (*multiply)(const float* packed, int64_t count, const Weights& weights, int64_t first, int64_t end,
                   float* sums, int64_t sums_stride);

  // Adds the bias from its element `first` on, if there is one, and rounds.
  void (*finish)(float* sums, int64_t count, Numbers bias, int64_t first, void* result, Format format);

  // Turns scores into their softmax, and gives their logsumexp. They have room as sums do.
  float (*softmax)(float* scores, int64_t count);

  // Of the first NaN, or else of the first largest number.
  int64_t (*position_of_maximum)(Numbers row, int64_t count);

  float (*sum_of_squares)(Numbers row, int64_t count);
};

extern const Loops kPortable, kAvx2, kAvx512;
// Rows and weights go in as pairs of bfloat16. So the rows must be that, and the weights not float32. Depth
// and groups must be even, and transposed weights have no scaling.
extern const Loops kAvx512Pairs;

}  // namespace lazuli::cpu::streaming
