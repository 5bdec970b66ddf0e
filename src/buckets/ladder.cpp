#include "buckets/ladder.h"

#include <algorithm>
#include <bit>

namespace lazuli::buckets {
namespace {

int64_t usual_bucket(int64_t size, Ladder ladder) {
  constexpr int64_t kForcedStep = 4, kFirstCoarse = 128, kLastDoubling = 256;
  if (ladder == Ladder::kForced) return (size / kForcedStep + 1) * kForcedStep;
  const auto power = static_cast<int64_t>(std::bit_ceil<uint64_t>(size));
  if (power <= kLastDoubling) return ladder == Ladder::kCoarse ? std::max(power, kFirstCoarse) : power;
  return size <= power / 4 * 3 ? power / 4 * 3 : power;
}

}  // namespace

int64_t bucket_for(int64_t size, Ladder ladder, const tape::Buckets* given) {
  if (given == nullptr) return usual_bucket(size, ladder);
  if (const auto found = std::ranges::lower_bound(given->sizes, size); found != given->sizes.end())
    return *found;
  return given->largest >= size ? std::min(given->largest, usual_bucket(size, ladder))
                                : usual_bucket(size, ladder);
}

}  // namespace lazuli::buckets
