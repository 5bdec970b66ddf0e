// 128-bit fingerprints. Caches compare these and nothing else, so they are wide enough that a collision
// will not happen by chance, and they hold no address, so they are the same in every process.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

namespace lazuli {

struct Hash {
  uint64_t low = 0;
  uint64_t high = 0;

  bool operator==(const Hash&) const = default;
};

struct HashOfHash {
  size_t operator()(const Hash& hash) const noexcept { return hash.low; }
};

// Takes one word at a time, since keys are gathered from scattered fields on every recorded operation.
class Hasher {
 public:
  // Two Feistel rounds: whatever the word, the state goes through a permutation and loses nothing.
  Hasher& add(uint64_t word) {
    state_.low ^= word;
    state_.high += scramble(state_.low, 0x9e3779b97f4a7c15);
    state_.low += scramble(state_.high, 0xd1b54a32d192ed03);
    return *this;
  }

  Hasher& add(const Hash& hash) { return add(hash.low).add(hash.high); }

  Hasher& add(std::span<const int64_t> words) {
    add(words.size());
    for (const int64_t word : words) add(word);
    return *this;
  }

  Hasher& add(std::string_view text) {
    add(text.size());
    for (size_t at = 0; at < text.size(); at += sizeof(uint64_t)) {
      uint64_t word = 0;
      std::memcpy(&word, text.data() + at, std::min(sizeof word, text.size() - at));
      add(word);
    }
    return *this;
  }

  Hash finish() const { return state_; }

 private:
  static uint64_t scramble(uint64_t word, uint64_t odd) {
    const auto product = static_cast<unsigned __int128>(word ^ std::rotl(odd, 23)) * odd;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }

  Hash state_{0x243f6a8885a308d3, 0x13198a2e03707344};
};

}  // namespace lazuli
