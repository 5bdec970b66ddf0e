// Recorded code that takes new random keys each time that it runs.
#pragma once

#include <optional>
#include <vector>

#include "runtime/device.h"
#include "tape/function.h"

namespace lazuli::aten {

// The most keys that are looked through for a seed.
constexpr size_t kMaxKeys = size_t{1} << 20;

struct Function {
  // Given the first key that the code could have taken.
  static Function with_keys_from(int64_t key, tape::FunctionRef graph);

  // It takes the keys that it needs from the device's generator, and at least so many.
  std::vector<int64_t> fresh_scalars(const runtime::Device& device, size_t fewest_keys = 0) const;

  tape::FunctionRef graph;
  // For each seed, how many keys the code had taken before it. A recomputation takes the same key again, and
  // must do so in every call. There is none for a key from a seed that the code set itself.
  std::vector<std::optional<size_t>> key_numbers;
};

}  // namespace lazuli::aten
