#include "backends/cpu/kernels/families.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <sstream>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/settings.h"

namespace lazuli::cpu {
namespace {

constexpr auto kNames = std::to_array<std::string_view>(
    {"matmul", "grouped_matmul", "few_rows", "convolution", "winograd", "depthwise", "patches", "attention",
     "few_queries", "layer_norm", "columns", "argmax", "sums_of_squares", "adam", "replace_slices",
     "random_bits"});

std::bitset<kNames.size()> read_setting() {
  std::string text = settings::text("LAZULI_KERNELS_OFF").value_or("");
  std::ranges::replace(text, ',', ' ');
  std::istringstream words(text);
  std::bitset<kNames.size()> named;
  for (std::string word; words >> word;) {
    const auto* const found = std::ranges::find(kNames, word);
    require(found != kNames.end(), ErrorKind::kValue, "LAZULI_KERNELS_OFF names '{}', which is none of {}",
            word, fmt::join(kNames, ", "));
    named.set(found - kNames.begin());
  }
  return named;
}

}  // namespace

bool is_off(Family family) {
  static const auto named = read_setting();
  return named[static_cast<size_t>(family)];
}

}  // namespace lazuli::cpu
