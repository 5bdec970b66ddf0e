#include "base/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <unordered_map>

#include "base/error.h"
#include "base/settings_table.h"

namespace lazuli::settings {
namespace {

constexpr std::array<std::string_view, 4> kTrueWords{"true", "yes", "on", "1"};
constexpr std::array<std::string_view, 4> kFalseWords{"false", "no", "off", "0"};

const Setting& find(std::string_view name) {
  static const auto& by_name = *[] {
    auto* made = new std::unordered_map<std::string_view, const Setting*>;
    for (const Setting& setting : table()) made->emplace(setting.name, &setting);
    return made;
  }();
  const auto found = by_name.find(name);
  require(found != by_name.end(), "{} is not in the table of settings", name);
  return *found->second;
}

template <typename Type>
const Type& type_of(const Setting& setting) {
  const Type* type = std::get_if<Type>(&setting.type);
  if (type == nullptr) fail("{} is read as the wrong type: it is {}", setting.name, describe_type(setting));
  return *type;
}

std::string_view as_given(const Setting& setting) {
  const char* value = std::getenv(setting.name.c_str());
  return value == nullptr ? "" : value;
}

std::string_view trimmed(const Setting& setting) {
  constexpr std::string_view kBlanks = " \t\n\r\f\v";
  const std::string_view given = as_given(setting);
  const size_t first = given.find_first_not_of(kBlanks);
  return first == std::string_view::npos ? ""
                                         : given.substr(first, given.find_last_not_of(kBlanks) + 1 - first);
}

[[noreturn]] void refuse(const Setting& setting) {
  fail(ErrorKind::kValue, "{} must be {}, but is {:?}", setting.name, describe_type(setting),
       as_given(setting));
}

template <typename Value>
Value default_of(const Setting& setting, const std::optional<Value>& fallback) {
  if (!fallback) fail("{} is not set, and has no default", setting.name);
  return *fallback;
}

// Null if it is none of them, in any case.
template <typename Words>
const Words::value_type* match(std::string_view given, const Words& words) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  const auto found = std::ranges::find_if(
      words, [&](std::string_view word) { return std::ranges::equal(given, word, {}, lower, lower); });
  return found == words.end() ? nullptr : &*found;
}

template <typename Value>
Value in_range(const Setting& setting) {
  const auto& range = type_of<Range<Value>>(setting);
  std::string_view given = trimmed(setting);
  if (given.empty()) return default_of(setting, range.fallback);
  if (given.starts_with('+')) given.remove_prefix(1);
  Value value{};
  const auto [stop, error] = std::from_chars(given.begin(), given.end(), value);
  const bool is_in_range = range.least <= value && value <= range.most;
  if (error != std::errc() || stop != given.end() || !is_in_range) refuse(setting);
  return value;
}

// Of the process's own user if the name is empty. Nothing if there is no such user.
std::optional<std::string> home_folder(const std::string& user) {
  const char* const home = std::getenv("HOME");
  if (user.empty() && home != nullptr) return home;
  constexpr size_t kEntryBytes = size_t{1} << 14;
  std::string buffer(kEntryBytes, '\0');
  passwd entry{}, *found = nullptr;
  if (user.empty()) {
    getpwuid_r(getuid(), &entry, buffer.data(), buffer.size(), &found);
  } else {
    getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found);
  }
  return found == nullptr ? std::nullopt : std::optional<std::string>(entry.pw_dir);
}

// No shell has done this for a variable that was quoted, or set by Python or in a container's file.
std::string with_home_folder(std::string_view path) {
  if (!path.starts_with('~')) return std::string(path);
  const size_t end = std::min(path.find('/'), path.size());
  const auto home = home_folder(std::string(path.substr(1, end - 1)));
  return home ? *home + std::string(path.substr(end)) : std::string(path);
}

std::string describe(const Flag& /*type*/) { return "true or false (or yes/no, on/off, 1/0)"; }
std::string describe(const Integer& type) {
  return fmt::format("a whole number from {} to {}", type.least, type.most);
}
std::string describe(const Number& type) {
  return fmt::format("a number from {} to {}", type.least, type.most);
}
std::string describe(const Choice& type) { return fmt::format("one of {}", fmt::join(type.words, ", ")); }
std::string describe(const Text& type) { return type.is_path ? "a path" : "text"; }

}  // namespace

std::string describe_type(const Setting& setting) {
  return std::visit([](const auto& type) { return describe(type); }, setting.type);
}

bool is_set(std::string_view name) { return !trimmed(find(name)).empty(); }

bool flag(std::string_view name) {
  const Setting& setting = find(name);
  const Flag& type = type_of<Flag>(setting);
  const std::string_view given = trimmed(setting);
  if (given.empty()) return default_of(setting, type.fallback);
  if (match(given, kTrueWords) != nullptr) return true;
  if (match(given, kFalseWords) != nullptr) return false;
  refuse(setting);
}

int64_t integer(std::string_view name) { return in_range<int64_t>(find(name)); }

double number(std::string_view name) { return in_range<double>(find(name)); }

std::string_view choice(std::string_view name) {
  const Setting& setting = find(name);
  const auto& words = type_of<Choice>(setting).words;
  const std::string_view given = trimmed(setting);
  const std::string* word = given.empty() ? &words.front() : match(given, words);
  if (word == nullptr) refuse(setting);
  return *word;
}

std::optional<std::string> text(std::string_view name) {
  const Setting& setting = find(name);
  const bool is_path = type_of<Text>(setting).is_path;
  const std::string_view given = trimmed(setting);
  if (given.empty()) return std::nullopt;
  return is_path ? with_home_folder(as_given(setting)) : std::string(given);
}

}  // namespace lazuli::settings
