// The kernels that `LAZULI_KERNELS_OFF` can name, to find one that is at fault or to measure what it gains.
#pragma once

#include <cstdint>

namespace lazuli::cpu {

enum class Family : uint8_t {
  kMatmul,
  kGroupedMatmul,
  kFewRows,
  kConvolution,
  kWinograd,
  kDepthwise,
  kPatches,
  kAttention,
  kFewQueries,
  kLayerNorm,
  kColumns,
  kArgmax,
  kSumsOfSquares,
  kAdam,
  kReplaceSlices,
  kRandomBits,
};

// The setting is read once. Throws if it has an unknown name.
bool is_off(Family family);

}  // namespace lazuli::cpu
