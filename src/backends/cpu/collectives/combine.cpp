#include "backends/cpu/collectives/combine.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e4m3fnuz.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Float8_e5m2fnuz.h>
#include <c10/util/Float8_e8m0fnu.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <complex>
#include <concepts>
#include <functional>

namespace lazuli::cpu {
namespace {

using Reduction = hlo::Collective::Reduction;

// In blocks that stay in the cache while every part is added in. Two parts need only one pass.
template <typename Stored, typename Wide>
void fold(std::span<const Bytes> parts, Bytes result, auto operation) {
  constexpr size_t kBlock = 1024;
  const size_t count = result.size() / sizeof(Stored);
  const auto elements = [](Bytes bytes) { return reinterpret_cast<Stored*>(bytes.data()); };
  if (parts.size() == 2) {
    const Stored *const first = elements(parts[0]), *const second = elements(parts[1]);
    Stored* const out = elements(result);
#pragma omp simd
    for (size_t i = 0; i < count; ++i)
      out[i] = static_cast<Wide>(operation(static_cast<Wide>(first[i]), static_cast<Wide>(second[i])));
    return;
  }
  std::array<Wide, kBlock> totals{};
  for (size_t start = 0; start < count; start += kBlock) {
    const size_t length = std::min(kBlock, count - start);
    std::copy_n(elements(parts[0]) + start, length, totals.begin());
    for (const Bytes part : parts.subspan(1)) {
      const Stored* const next = elements(part) + start;
      for (size_t i = 0; i < length; ++i)
        totals[i] = static_cast<Wide>(operation(totals[i], static_cast<Wide>(next[i])));
    }
    std::copy_n(totals.begin(), length, elements(result) + start);
  }
}

template <typename Stored, typename Wide = Stored>
void combine_as(Reduction reduction, std::span<const Bytes> parts, Bytes result) {
  const auto with = [&](auto operation) { fold<Stored, Wide>(parts, result, operation); };
  if constexpr (std::integral<Wide>) {
    // Unsigned, because signed overflow is undefined, where tensors wrap.
    if (reduction == Reduction::kSum) with(std::plus<uint64_t>());
    if (reduction == Reduction::kProduct) with(std::multiplies<uint64_t>());
    if (reduction == Reduction::kAnd) with(std::bit_and());
    if (reduction == Reduction::kOr) with(std::bit_or());
    if (reduction == Reduction::kXor) with(std::bit_xor());
  } else {
    if (reduction == Reduction::kSum) with(std::plus());
    if (reduction == Reduction::kProduct) with(std::multiplies());
  }
  if constexpr (std::totally_ordered<Wide>) {
    const auto is_nan = [](Wide x) { return std::not_equal_to()(x, x); };
    if (reduction == Reduction::kMin) with([&](Wide x, Wide y) { return x < y || is_nan(x) ? x : y; });
    if (reduction == Reduction::kMax) with([&](Wide x, Wide y) { return x > y || is_nan(x) ? x : y; });
  }
}

}  // namespace

void combine(Reduction reduction, hlo::DType dtype, std::span<const Bytes> parts, Bytes result) {
  // In the order of hlo::DType.
  static constexpr std::array kByDType{combine_as<bool>,
                                       combine_as<uint8_t>,
                                       combine_as<uint16_t>,
                                       combine_as<uint32_t>,
                                       combine_as<uint64_t>,
                                       combine_as<int8_t>,
                                       combine_as<int16_t>,
                                       combine_as<int32_t>,
                                       combine_as<int64_t>,
                                       combine_as<c10::Float8_e4m3fn, float>,
                                       combine_as<c10::Float8_e5m2, float>,
                                       combine_as<c10::Float8_e4m3fnuz, float>,
                                       combine_as<c10::Float8_e5m2fnuz, float>,
                                       combine_as<c10::Float8_e8m0fnu, float>,
                                       combine_as<c10::Half, float>,
                                       combine_as<c10::BFloat16, float>,
                                       combine_as<float>,
                                       combine_as<double>,
                                       combine_as<std::complex<float>>,
                                       combine_as<std::complex<double>>};
  kByDType.at(static_cast<size_t>(dtype))(reduction, parts, result);
}

}  // namespace lazuli::cpu
