// Settings come from the environment, and are read when first needed: clients set them after the import.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace lazuli::settings {

// An empty variable counts as unset.
std::optional<std::string> text(const char* name);

int64_t integer(const char* name, int64_t fallback, int64_t least, int64_t most);

// The first choice is the default.
std::string_view choice(const char* name, std::initializer_list<std::string_view> choices);

}  // namespace lazuli::settings
