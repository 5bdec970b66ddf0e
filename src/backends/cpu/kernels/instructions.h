// The instructions that kernels use. They are ATen's, so that ATEN_CPU_CAPABILITY chooses for both.
#pragma once

#include <cstdint>

#include "backends/cpu/dense/loops.h"

namespace lazuli::cpu {

enum class Instructions : uint8_t { kPortable, kAvx2, kAvx512 };

Instructions instructions();

const dense::Loops& dense_loops();

// Of any width. The strip of y that is in use stays in the cache.
void multiply_in_strips(dense::Product product);

#if defined(__x86_64__) && !defined(__clang__)
namespace detail {

template <typename Work>
[[gnu::target("avx2,fma,bmi2"), gnu::flatten]] void with_avx2(const Work& work) {
  work();
}

template <typename Work>
[[gnu::target("avx2,fma,bmi2,avx512f,avx512vl,avx512bw,avx512dq"), gnu::flatten]] void with_avx512(
    const Work& work) {
  work();
}

}  // namespace detail

// Calls `work`, whose loops are compiled for each set.
void vectorized(const auto& work) {
  if (instructions() == Instructions::kAvx512) return detail::with_avx512(work);
  instructions() == Instructions::kAvx2 ? detail::with_avx2(work) : work();
}
#else
void vectorized(const auto& work) { work(); }
#endif

}  // namespace lazuli::cpu
