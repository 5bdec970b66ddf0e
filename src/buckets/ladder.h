// The sizes that an axis is padded to.
#pragma once

#include <cstdint>

#include "tape/padding.h"

namespace lazuli::buckets {

enum class Ladder : uint8_t {
  kCoarse,  // 128, 256, 384, 512, 768, 1024, 1536, and so on. Beyond 256, none adds more than half.
  kFine,    // The same, after the powers of two below 128.
  kForced,  // Always a little more than the size.
};

// `given` may be null.
int64_t bucket_for(int64_t size, Ladder ladder, const tape::Buckets* given);

}  // namespace lazuli::buckets
