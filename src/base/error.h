// The one family of exceptions. A kind names the Python exception that the user will see.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace lazuli {

enum class ErrorKind : uint8_t { kRuntime, kIndex, kValue, kType, kNotImplemented, kOutOfMemory, kLinAlg };

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

template <typename... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> message, Args&&... args) {
  throw Error(kind, fmt::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  fail(ErrorKind::kRuntime, message, std::forward<Args>(args)...);
}

template <typename... Args>
void require(bool condition, ErrorKind kind, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) [[unlikely]] {
    fail(kind, message, std::forward<Args>(args)...);
  }
}

template <typename... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  require(condition, ErrorKind::kRuntime, message, std::forward<Args>(args)...);
}

}  // namespace lazuli
