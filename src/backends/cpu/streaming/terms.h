// What a lane multiplies in one step: one float32, or a pair of bfloat16. Either is a word of packed rows.
#pragma once

#include "backends/cpu/streaming/lanes.h"

namespace lazuli::cpu::streaming {
namespace {

struct Singles {
  static constexpr int kTerms = 1;

  static Floats add_products(Floats sums, Floats x, Floats y) { return sums + x * y; }
  static Floats ones() { return spread(1); }

  // Of terms that follow one another.
  static Floats along(const auto* from) { return widened(from); }

  // Of neighbouring sums, whose next terms are `stride` further on.
  static Floats across(const auto* from, int64_t /*stride*/) { return widened(from); }

  static void across(const Nibbles* from, int64_t /*stride*/, Floats& low, Floats& high) {
    const Ints bytes = extended(from);
    low = to_floats(bytes & 15);
    high = to_floats(bytes >> 4);
  }
};

#ifdef __AVX512BF16__
struct Pairs {
  static constexpr int kTerms = 2;

  static Floats add_products(Floats sums, Floats x, Floats y) {
    return _mm512_dpbf16_ps(sums, as<__m512bh>(x), as<__m512bh>(y));
  }
  static Floats ones() { return paired(spread(1), spread(1)); }

  static Floats along(const BFloat16* from) { return load(from); }
  static Floats along(const int8_t* from) {
    return as<Floats>(_mm512_cvtne2ps_pbh(widened(from + kLanes), widened(from)));
  }

  static Floats across(const int8_t* from, int64_t stride) {
    return paired(widened(from), widened(from + stride));
  }
  static Floats across(const BFloat16* from, int64_t stride) { return as<Floats>(joined(from, stride)); }

  static void across(const Nibbles* from, int64_t stride, Floats& low, Floats& high) {
    // A lookup reads five bits of its index, so the table has the numbers below 16 twice.
    const Floats numbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const auto table = as<__m512i>(_mm512_cvtne2ps_pbh(numbers, numbers));
    const Bits bytes = joined(from, stride);
    low = as<Floats>(_mm512_permutexvar_epi16(as<__m512i>(bytes), table));
    high = as<Floats>(_mm512_permutexvar_epi16(as<__m512i>(bytes >> 4), table));
  }

 private:
  // Of floats that bfloat16 holds exactly.
  static Floats paired(Floats first, Floats second) {
    return as<Floats>(as<Bits>(first) >> 16 | as<Bits>(second));
  }

  static Bits joined(const auto* from, int64_t stride) {
    return as<Bits>(extended(from)) | as<Bits>(extended(from + stride)) << 16;
  }
};
#else
using Pairs = Singles;
#endif

// Packed rows are [band, run, row, word], so that a loop reaches all of a band's rows from one address.
constexpr int kRunWords = 64;

// A band of fewer rows is a power of two.
template <int kRows>
struct Band {
  const float* words;

  const float* at(uint64_t word) const {
    return words + word / kRunWords * (kRows * kRunWords) + word % kRunWords;
  }
};

constexpr int kBandRows = kRegisters / 4;
static_assert(kBand % kBandRows == 0 && kRun % (2 * kRunWords) == 0);

constexpr int band_rows(int64_t left) {
  return left > kBandRows / 2 ? kBandRows : left > 2 ? 4 : static_cast<int>(left);
}

template <typename Terms>
constexpr int64_t words_in_row(int64_t depth) {
  return round_up(depth, kRunWords * Terms::kTerms) / Terms::kTerms;
}

// Calls `use(band, its first row)`.
template <typename Terms>
[[gnu::always_inline]] inline void for_each_band(const float* packed, int64_t count, int64_t depth,
                                                 const auto& use) {
  for (int64_t row = 0; row < count; row += kBandRows) {
    const float* const words = packed + row * words_in_row<Terms>(depth);
    const int rows = band_rows(count - row);
    if (rows == kBandRows) {
      use(Band<kBandRows>{words}, row);
    } else if (rows == 4) {
      use(Band<4>{words}, row);
    } else if (rows == 2) {
      use(Band<2>{words}, row);
    } else {
      use(Band<1>{words}, row);
    }
  }
}

// `Terms::along` with zeros after the first `count`.
template <typename Terms, typename Element>
inline Floats first_along(const Element* from, int64_t count) {
  if (count >= kLanes * Terms::kTerms) return Terms::along(from);
  Element part[kLanes * Terms::kTerms]{};
  __builtin_memcpy(part, from, count * sizeof(Element));
  return Terms::along(part);
}

template <typename Terms, typename Element>
constexpr bool kTakes = Terms::kTerms == 1 || sizeof(Element) < 4;

template <typename Terms>
void pack(Numbers rows, int64_t count, int64_t depth, int64_t stride, float* packed) {
  with_elements(rows, [&]<typename Element>(const Element* from) {
    if constexpr (kTakes<Terms, Element>) {
      for (int64_t first = 0; first < count; first += kBandRows) {
        for (int64_t word = 0; word < words_in_row<Terms>(depth); word += kRunWords) {
          for (int64_t row = first; row < first + band_rows(count - first); ++row) {
            for (int i = 0; i < kRunWords; i += kLanes, packed += kLanes) {
              const int64_t k = (word + i) * Terms::kTerms;
              store(packed, row < count && k < depth ? first_along<Terms>(from + row * stride + k, depth - k)
                                                     : Floats{});
            }
          }
        }
      }
    }
  });
}

}  // namespace
}  // namespace lazuli::cpu::streaming
