#include "base/settings.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "base/error.h"

namespace lazuli::settings {

std::optional<std::string> text(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

int64_t integer(const char* name, int64_t fallback, int64_t least, int64_t most) {
  const auto given = text(name);
  if (!given) return fallback;
  int64_t value = 0;
  const char* end = given->data() + given->size();
  const auto [stop, error] = std::from_chars(given->data(), end, value);
  require(error == std::errc() && stop == end && least <= value && value <= most, ErrorKind::kValue,
          "{} must be a whole number from {} to {}, but is '{}'", name, least, most, *given);
  return value;
}

std::string_view choice(const char* name, std::initializer_list<std::string_view> choices) {
  const auto given = text(name);
  if (!given) return *choices.begin();
  const auto* found = std::ranges::find(choices, *given);
  require(found != choices.end(), ErrorKind::kValue, "{} must be one of {}, but is '{}'", name,
          fmt::join(choices, ", "), *given);
  return *found;
}

}  // namespace lazuli::settings
