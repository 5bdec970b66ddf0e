#include "backends/cpu/kernels/threefry.h"

#include <array>
#include <bit>
#include <cstring>

#include "backends/cpu/kernels/routines.h"

namespace lazuli::cpu {

namespace {

void fill(uint64_t key, uint64_t first_block, std::span<uint64_t> blocks) {
  constexpr std::array kRotations{13, 15, 26, 6, 17, 29, 16, 24};
  constexpr uint32_t kParity = 0x1BD11BDA;
  const auto low = static_cast<uint32_t>(key), high = static_cast<uint32_t>(key >> 32);
  const std::array<uint32_t, 3> keys{low, high, low ^ high ^ kParity};
  for (size_t i = 0; i < blocks.size(); ++i) {
    uint32_t x = static_cast<uint32_t>(first_block + i) + keys[0];
    uint32_t y = static_cast<uint32_t>((first_block + i) >> 32) + keys[1];
#pragma GCC unroll 20
    for (uint32_t round = 0; round < 20; ++round) {
      x += y;
      y = std::rotl(y, kRotations[round % 8]) ^ x;
      if (round % 4 != 3) continue;
      const uint32_t injection = round / 4 + 1;
      x += keys[injection % 3];
      y += keys[(injection + 1) % 3] + injection;
    }
    blocks[i] = uint64_t{y} << 32 | x;
  }
}

}  // namespace

void threefry(uint64_t key, uint64_t first_block, std::span<uint64_t> blocks) {
  vectorized([&] { fill(key, first_block, blocks); });
}

void random_bits(const Call& call) {
  constexpr int64_t kOperationsPerBlock = 8;
  const uint64_t key = *reinterpret_cast<const uint64_t*>(call.operands[0].data);
  const Array& words = call.results[0];
  const int64_t whole = words.type.bytes() / 8;
  call.pool.run_ranges(whole, kOperationsPerBlock, [&](int64_t first, int64_t end) {
    threefry(key, first, std::span(reinterpret_cast<uint64_t*>(words.data) + first, end - first));
  });
  uint64_t last = 0;
  threefry(key, whole, {&last, 1});
  std::memcpy(words.data + whole * 8, &last, words.type.bytes() % 8);
}

}  // namespace lazuli::cpu
