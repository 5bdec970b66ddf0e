// How each format is read into vectors.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "backends/cpu/streaming/loops.h"
#include "backends/cpu/vectors.h"

namespace lazuli::cpu::streaming {
namespace {

constexpr int64_t kCacheLine = 64, kBytesAhead = 4096;
// So many words of rows or of sums stay in the nearest cache. A load from the next would wait behind those
// from memory.
constexpr int64_t kCachedWords = 6144;

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

using BFloat16 = uint16_t;
using Nibbles = uint8_t;

inline Floats to_floats(Ints integers) { return __builtin_convertvector(integers, Floats); }

// GCC makes several instructions of a widening conversion between its own vectors.
#if defined(__AVX512F__)
constexpr __mmask16 kAllLanes = 0xffff;  // The forms without a mask make GCC 12 warn.
inline Ints extended(const int8_t* from) {
  return as<Ints>(_mm512_maskz_cvtepi8_epi32(kAllLanes, load<__m128i>(from)));
}
inline Ints extended(const uint8_t* from) {
  return as<Ints>(_mm512_maskz_cvtepu8_epi32(kAllLanes, load<__m128i>(from)));
}
inline Ints extended(const uint16_t* from) {
  return as<Ints>(_mm512_maskz_cvtepu16_epi32(kAllLanes, load<__m256i>(from)));
}
#elif defined(__AVX2__)
inline Ints extended(const int8_t* from) { return as<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
inline Ints extended(const uint8_t* from) { return as<Ints>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
inline Ints extended(const uint16_t* from) { return as<Ints>(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
#else
inline Ints extended(const auto* from) { return Ints{from[0], from[1], from[2], from[3]}; }
#endif

inline Floats widened(const float* from) { return load(from); }
inline Floats widened(const BFloat16* from) { return as<Floats>(as<Bits>(extended(from)) << 16); }
inline Floats widened(const int8_t* from) { return to_floats(extended(from)); }

// With zeros after the first `count`.
template <typename Element>
inline Floats widened(const Element* from, int64_t count) {
  if (count >= kLanes) return widened(from);
  Element part[kLanes]{};
  __builtin_memcpy(part, from, count * sizeof(Element));
  return widened(part);
}

inline Halves narrowed(Floats x) {
  constexpr uint32_t kNan = 0x7fc0;
  const Bits bits = as<Bits>(x), nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? nearest_even : kNan, Halves);  // NOLINT(misc-redundant-expression)
}

// Calls `use` with a pointer of the right type. Not for int4.
[[gnu::always_inline]] inline void with_elements(Numbers numbers, const auto& use) {
  if (numbers.format == Format::kFloat32) return use(static_cast<const float*>(numbers.data));
  if (numbers.format == Format::kBFloat16) return use(static_cast<const BFloat16*>(numbers.data));
  use(static_cast<const int8_t*>(numbers.data));
}

// The even or the odd lanes of a, and then those of b.
template <int kFirst, int... kIndex>
inline Floats every_other(Floats a, Floats b) {
  if constexpr (sizeof...(kIndex) == kLanes) {
    return __builtin_shufflevector(a, b, (2 * kIndex + kFirst)...);
  } else {
    return every_other<kFirst, kIndex..., sizeof...(kIndex)>(a, b);
  }
}

// Lane i is the sum of the lanes of vector i.
template <int kCount, int kWidth = kLanes>
[[gnu::always_inline]] inline Floats sum_each(const Floats* vectors) {
  if constexpr (kWidth == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = kWidth / 2;
    const Floats a = sum_each<least(kCount, kHalf), kHalf>(vectors);
    Floats b = a;
    if constexpr (kCount > kHalf) b = sum_each<kCount - kHalf, kHalf>(vectors + kHalf);
    return every_other<0>(a, b) + every_other<1>(a, b);
  }
}

// An address that may lie beyond its array.
inline void fetch_ahead(const void* start, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(start) + bytes), 0, 2);
}

}  // namespace
}  // namespace lazuli::cpu::streaming
