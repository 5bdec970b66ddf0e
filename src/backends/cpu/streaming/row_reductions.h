// Reductions of one row.
#pragma once

#include "backends/cpu/streaming/lanes.h"

namespace lazuli::cpu::streaming {
namespace {

// Integers in the floats' order, with NaN above all and both zeros alike. XLA's threads would compare
// subnormal floats as zeros.
inline Ints in_order(Floats x) {
  constexpr int32_t kInfinity = 0x7f800000, kMagnitude = 0x7fffffff;
  const Ints bits = as<Ints>(x), magnitude = bits & kMagnitude;
  return magnitude > kInfinity ? kMagnitude : bits < 0 ? -magnitude : magnitude;
}

// The row is at least a vector long.
inline int64_t position_of_maximum(Numbers row, int64_t count) {
  constexpr int64_t kPart = 32 * kLanes;
  int64_t position = 0;
  with_elements(row, [&](const auto* from) {
    const auto keys_at = [&](int64_t i) { return in_order(widened(from + least(i, count - kLanes))); };
    int32_t best = INT32_MIN;
    for (int64_t first = 0; first < count; first += kPart) {
      Ints tops = keys_at(first);
      for (int64_t i = first; i < least(first + kPart, count); i += kLanes)
        tops = keys_at(i) > tops ? keys_at(i) : tops;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (tops[lane] > best) position = first;
        best = tops[lane] > best ? tops[lane] : best;
      }
    }
    while (keys_at(position)[position - least(position, count - kLanes)] != best) ++position;
  });
  return position;
}

// In short runs, so that a long row loses no digits.
inline float sum_of_squares(Numbers row, int64_t count) {
  constexpr int64_t kPart = 32 * kLanes;
  Floats totals{};
  with_elements(row, [&](const auto* from) {
    for (int64_t first = 0; first < count; first += kPart) {
      Floats sums{};
      for (int64_t i = first; i < least(first + kPart, count); i += kLanes) {
        const Floats x = widened(from + i, count - i);
        sums += x * x;
      }
      totals += sums;
    }
  });
  return sum_each<1>(&totals)[0];
}

}  // namespace
}  // namespace lazuli::cpu::streaming
