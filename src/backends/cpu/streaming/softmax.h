// The softmax of one query's scores.
#pragma once

#include "backends/cpu/streaming/lanes.h"

namespace lazuli::cpu::streaming {
namespace {

// Of numbers up to 0, to about an ulp. Results below the normal floats are 0, and NaN stays.
inline Floats exponential(Floats x) {
  constexpr float kLowest = -87.3F, kLog2E = 1.44269504F;
  // The first has so few bits that its multiples are exact.
  constexpr float kLn2 = 0.693145751953125F, kRestOfLn2 = 1.42860682e-6F;
  // Adding it leaves the nearest integer in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const Floats shifted = x * kLog2E + kRounder, twos = shifted - kRounder;
  const Floats rest = x - twos * kLn2 - twos * kRestOfLn2;
  Floats series = spread(1.0F / 5040);
  constexpr float kCoefficients[]{1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1, 1};
  for (const float coefficient : kCoefficients) series = series * rest + coefficient;
  return x < kLowest ? Floats{} : series * as<Floats>((as<Bits>(shifted) + 127) << 23);
}

inline float softmax(float* scores, int64_t count) {
  constexpr float kHidden = -__builtin_inff();
  for (int64_t i = count; i % kLanes != 0; ++i) scores[i] = kHidden;
  Floats tops = spread(kHidden), sums{};
  for (int64_t i = 0; i < count; i += kLanes) tops = load(scores + i) > tops ? load(scores + i) : tops;
  float top = kHidden;
  for (int lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
  if (top == kHidden) top = 0;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats powers = exponential(load(scores + i) - top);
    store(scores + i, powers);
    sums += powers;
  }
  const float sum = sum_each<1>(&sums)[0], factor = sum == 0 ? 0 : 1 / sum;
  for (int64_t i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) * factor);
  return top + __builtin_logf(sum);
}

}  // namespace
}  // namespace lazuli::cpu::streaming
