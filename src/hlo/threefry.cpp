#include "hlo/threefry.h"

#include <array>
#include <cstdint>
#include <limits>
#include <utility>

#include "hlo/elementwise.h"
#include "hlo/shape.h"

namespace lazuli::hlo {
namespace {

using Words = std::pair<Value, Value>;

// The low half first.
Words halves_of(Value x) {
  const Value low = convert(x, DType::kUInt32);
  return {low, x.dtype() == DType::kUInt32 ? full(0, low.type()) : convert(x >> 32, DType::kUInt32)};
}

// In row-major order.
Value positions_in(const Dims& dims) {
  const bool is_small = product(dims) <= std::numeric_limits<uint32_t>::max();
  const Type type{is_small ? DType::kUInt32 : DType::kUInt64, dims};
  Value position = full(0, type);
  for (int64_t axis = 0; axis < std::ssize(dims); ++axis) position = position * dims[axis] + iota(type, axis);
  return position;
}

// Threefry-2x32 with 20 rounds (Salmon et al., 2011).
Words encrypt(Words counter, Words key) {
  constexpr std::array kRotations{13, 15, 26, 6, 17, 29, 16, 24};
  constexpr int64_t kParity = 0x1BD11BDA;
  const std::array keys{key.first, key.second, key.first ^ key.second ^ kParity};
  Value x = counter.first + keys[0], y = counter.second + keys[1];
  for (int round = 0; round < 20; ++round) {
    const int bits = kRotations.at(round % 8), injection = round / 4 + 1;
    x = x + y;
    y = ((y << bits) | (y >> (32 - bits))) ^ x;
    if (round % 4 != 3) continue;
    x = x + keys.at(injection % 3);
    y = y + (keys.at((injection + 1) % 3) + injection);
  }
  return {x, y};
}

}  // namespace

Value threefry_by_element(Value key, const Type& type) {
  return threefry_at(key, positions_in(type.dims), type.dtype);
}

Value threefry_at(Value key, Value position, DType dtype) {
  const bool is_wide = byte_width(dtype) == 8;
  const auto [low, high] =
      encrypt(halves_of(is_wide ? position : position >> 1), halves_of(convert(key, DType::kUInt64)));
  if (!is_wide) return select((position & 1) == 0, low, high);
  return convert(low, dtype) | (convert(high, dtype) << 32);
}

}  // namespace lazuli::hlo
