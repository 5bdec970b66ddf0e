// Vectors as wide as this source's instructions, for the loops that are compiled once for each set of those.
// Such loops define no function that the linker could share between two sets, and call none of the standard
// library's.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <cstdint>

namespace lazuli::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

constexpr int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

template <typename Vector = Floats>
inline Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(void* to, auto vector) { __builtin_memcpy(to, &vector, sizeof vector); }

// These touch only `count` floats, which is at most a vector's. The other lanes read as zeros.
#if defined(__AVX512F__)
inline Floats load_first(const float* from, int64_t count) {
  return _mm512_maskz_loadu_ps((1U << count) - 1, from);
}
inline void store_first(float* to, Floats x, int64_t count) {
  _mm512_mask_storeu_ps(to, (1U << count) - 1, x);
}
#else
[[gnu::always_inline]] inline Floats load_first(const float* from, int64_t count) {
  if (count == kLanes) return load(from);
  float part[kLanes]{};
  __builtin_memcpy(part, from, count * sizeof(float));
  return load(part);
}

[[gnu::always_inline]] inline void store_first(float* to, Floats x, int64_t count) {
  if (count == kLanes) return store(to, x);
  float part[kLanes];
  store(part, x);
  __builtin_memcpy(to, part, count * sizeof(float));
}
#endif

template <typename To>
inline To as(auto from) {
  return __builtin_bit_cast(To, from);
}

// Keeps the compiler from reading it from memory again for each use.
inline Floats in_register(Floats x) {
#ifdef __AVX2__
  asm("" : "+v"(x));
#endif
  return x;
}

inline Floats spread(float number) { return number - Floats{}; }

// Of numbers up to 88, to about an ulp. Results below the normal floats are 0, and NaN stays.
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

}  // namespace
}  // namespace lazuli::cpu
