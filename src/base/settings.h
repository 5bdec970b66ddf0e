// Settings come from the environment, and are read when first needed: clients set them after the import.
// settings_table.cpp has each one's type and default. A variable that is empty or blank counts as unset, and
// a value of the wrong type throws an error that names the variable.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lazuli::settings {

bool is_set(std::string_view name);

// A setting whose default depends on something else has none in the table. Ask `is_set` first.
bool flag(std::string_view name);
int64_t integer(std::string_view name);
double number(std::string_view name);

// In the table's spelling.
std::string_view choice(std::string_view name);

// Only a path keeps the white space around it, and has the home folder in place of a leading `~`.
std::optional<std::string> text(std::string_view name);

}  // namespace lazuli::settings
