// Brings every kind of scaling to q * scale + offset, in float32.
#pragma once

#include "backends/cpu/streaming/lanes.h"

namespace lazuli::cpu::streaming {
namespace {

// For `count` of `all` groups, which follow one another in memory. It writes whole vectors.
[[gnu::always_inline]] inline void widen_scales(const Weights& weights, int64_t all, int64_t first,
                                                int64_t count, float* scales, float* offsets) {
  if (weights.scaling == Scaling::kPaired) {
    return with_elements(weights.scales, [&](const auto* pairs) {
      for (int64_t i = 0; i < count; i += kLanes) {
        const Floats a = widened(pairs + 2 * (first + i)), b = widened(pairs + 2 * (first + i) + kLanes);
        store(scales + i, every_other<0>(a, b));
        store(offsets + i, every_other<1>(a, b) - 8 * every_other<0>(a, b));
      }
    });
  }
  const auto widen = [&](Numbers numbers, float* to) {
    with_elements(numbers, [&](const auto* from) {
      for (int64_t i = 0; i < count; i += kLanes) store(to + i, widened(from + first + i, all - first - i));
    });
  };
  widen(weights.scales, scales);
  if (weights.scaling == Scaling::kScale) return;
  widen(weights.zeros, offsets);
  for (int64_t i = 0; i < count; i += kLanes)
    store(offsets + i,
          -load(offsets + i) * (weights.scaling == Scaling::kZeroPoint ? load(scales + i) : spread(1)));
}

inline void fetch_scales(const Weights& weights, int64_t first, int64_t count) {
  const auto fetch = [&](Numbers numbers, int64_t each) {
    with_elements(numbers, [&]<typename Element>(const Element* from) {
      const int64_t size = each * static_cast<int64_t>(sizeof(Element));
      for (int64_t byte = 0; byte < count * size; byte += kCacheLine) fetch_ahead(from, first * size + byte);
    });
  };
  fetch(weights.scales, weights.scaling == Scaling::kPaired ? 2 : 1);
  if (weights.zeros.data != nullptr) fetch(weights.zeros, 1);
}

}  // namespace
}  // namespace lazuli::cpu::streaming
