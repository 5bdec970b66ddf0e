// A loaded PJRT plugin, and the one way to call into it.
#pragma once

#include <pjrt_c_api.h>

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "base/completion.h"
#include "base/error.h"

// Calls the entry PJRT_<name> with the given fields, and returns its argument struct with the outputs set:
//   LAZULI_PJRT_CALL(plugin, Client_PlatformName, .client = client).platform_name
#define LAZULI_PJRT_CALL(plugin, name, ...)                                     \
  (plugin).call(&PJRT_Api::PJRT_##name, offsetof(PJRT_Api, PJRT_##name), #name, \
                PJRT_##name##_Args{.struct_size = PJRT_##name##_Args_STRUCT_SIZE, __VA_ARGS__})

// The same, for destructors, which can do nothing about a failure.
#define LAZULI_PJRT_RELEASE(plugin, name, ...) \
  (plugin).release(&PJRT_Api::PJRT_##name,     \
                   PJRT_##name##_Args{.struct_size = PJRT_##name##_Args_STRUCT_SIZE, __VA_ARGS__})

namespace lazuli::pjrt {

// Every such error starts with them. Accelerate looks for " out of memory." before it tries a smaller batch.
constexpr const char* kOutOfMemoryWords = "XLA ran out of memory.";

// A plugin that was built with a later header may read and write that header's fields, whatever `struct_size`
// says: some revisions of XLA do, in Executable_GetCompiledMemoryStats. So a struct is followed by zeros.
template <typename Struct>
struct Padded {
  Struct fields;
  std::array<std::byte, 128> later_fields{};
};

class Plugin {
 public:
  // A plugin cannot be unloaded, so the result lasts as long as the process.
  static const Plugin& load(const std::string& path);

  template <typename Entry, typename Args>
  Args call(Entry PJRT_Api::* entry, size_t offset, const char* name, Args args) const {
    require(offset < api_->struct_size && api_->*entry != nullptr, "the PJRT plugin {} has no entry PJRT_{}",
            path_, name);
    Padded<Args> padded{args};
    if (const auto error = take((api_->*entry)(&padded.fields))) throw Error(*error);
    return padded.fields;
  }

  template <typename Entry, typename Args>
  void release(Entry PJRT_Api::* entry, Args args) const noexcept {
    Padded<Args> padded{args};
    if (usable()) destroy((api_->*entry)(&padded.fields));
  }

  const std::string& path() const { return path_; }
  std::string api_version() const;

  // Null if the plugin has none of this type.
  const PJRT_Extension_Base* extension(PJRT_Extension_Type type) const;

  // Takes over an error that an extension returned, and throws it.
  void check(PJRT_Error* error) const;

  // Both take over the event. The callback runs once, on any thread, and must not throw.
  void when_ready(PJRT_Event* event, std::function<void(std::optional<Error>)> callback) const;
  std::shared_ptr<const Completion> watch(PJRT_Event* event, std::function<void()> on_finish = {}) const;

 private:
  Plugin(std::string path, const PJRT_Api* api) : path_(std::move(path)), api_(api) {}

  static bool usable() noexcept;
  std::optional<Error> take(PJRT_Error* error) const;
  void destroy(PJRT_Error* error) const noexcept;

  std::string path_;
  const PJRT_Api* api_;
};

}  // namespace lazuli::pjrt
