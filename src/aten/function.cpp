#include "aten/function.h"

#include <unordered_map>

#include "aten/device.h"
#include "aten/generator.h"

namespace lazuli::aten {

Function Function::with_keys_from(int64_t key, tape::FunctionRef graph) {
  std::unordered_map<int64_t, std::optional<size_t>> number_of;
  for (const size_t seed : graph->seeds) number_of[graph->scalars[seed]];
  for (size_t number = 0, missing = number_of.size(); missing > 0 && number < kMaxKeys;
       ++number, key = key_after(key)) {
    const auto found = number_of.find(key);
    if (found == number_of.end()) continue;
    found->second = number;
    --missing;
  }
  std::vector<std::optional<size_t>> numbers;
  numbers.reserve(graph->seeds.size());
  for (const size_t seed : graph->seeds) numbers.push_back(number_of[graph->scalars[seed]]);
  return {std::move(graph), std::move(numbers)};
}

std::vector<int64_t> Function::fresh_scalars(const runtime::Device& device, size_t fewest_keys) const {
  std::vector<int64_t> scalars = graph->scalars, keys;
  const auto take_until = [&](size_t count) {
    while (keys.size() < count) keys.push_back(next_key(std::nullopt, to_torch(device).index()));
  };
  take_until(fewest_keys);
  for (size_t i = 0; i < key_numbers.size(); ++i) {
    const std::optional<size_t> number = key_numbers[i];
    if (!number) continue;
    take_until(*number + 1);
    scalars[graph->seeds[i]] = keys[*number];
  }
  return scalars;
}

}  // namespace lazuli::aten
