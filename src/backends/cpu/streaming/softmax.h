// The softmax of one query's scores.
#pragma once

#include "backends/cpu/streaming/lanes.h"

namespace lazuli::cpu::streaming {
namespace {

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
