#include "compile/codegen.h"

#include <fstream>
#include <iterator>
#include <sstream>
#include <vector>

#include "base/settings.h"

namespace lazuli::compile {
namespace {

constexpr const char* kDisabledPasses = "xla_disable_hlo_passes";

// The variable holds the flags, or else the name of a file that does.
std::vector<std::string> xla_flags() {
  using Words = std::istream_iterator<std::string>;
  const std::string text = settings::text("XLA_FLAGS").value_or("");
  std::istringstream line(text);
  std::vector<std::string> words{Words(line), Words()};
  if (words.empty() || words.front().starts_with("--")) return words;
  std::ifstream file(text);
  return {Words(file), Words()};
}

}  // namespace

void disable_passes(pjrt::Options& options, const std::string& names) {
  const auto [entry, is_new] = options.try_emplace(kDisabledPasses, names);
  if (auto* const passes = is_new ? nullptr : std::get_if<std::string>(&entry->second))
    *passes += "," + names;
}

pjrt::Options with_defaults(pjrt::Options overrides, const pjrt::Options& defaults) {
  if (defaults.contains(kDisabledPasses) && overrides.contains(kDisabledPasses))
    disable_passes(overrides, std::get<std::string>(defaults.at(kDisabledPasses)));
  overrides.insert(defaults.begin(), defaults.end());
  return overrides;
}

pjrt::Options fitted_to_xla_flags(pjrt::Options defaults) {
  for (std::string flag : xla_flags()) {
    if (!flag.starts_with("--")) continue;
    std::erase_if(flag, [](char letter) { return letter == '"' || letter == '\''; });
    const size_t equals = flag.find('=');
    const std::string name = flag.substr(0, equals).substr(2);
    if (name != kDisabledPasses) {
      defaults.erase(name);
    } else if (equals < flag.size() - 1) {
      disable_passes(defaults, flag.substr(equals + 1));
    }
  }
  return defaults;
}

}  // namespace lazuli::compile
