// PJRT's profiler extension, as its header describes it. The profile is whatever a test has given it.
// With STRICT_PROFILER_FROM, the extension is that of the plugin at that path.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "strict.h"

namespace strict {
namespace {

struct ErrorArgs {
  size_t struct_size;
  void* priv;
  const char* error;
  const char* message;
  size_t message_size;
};

struct CreateArgs {
  size_t struct_size;
  const char* options;
  size_t options_size;
  void* profiler;
};

// The last two fields are for collecting.
struct ProfilerArgs {
  size_t struct_size;
  void* profiler;
  char* buffer;
  size_t buffer_size;
};

// An error is its message.
struct ProfilerApi {
  size_t struct_size = sizeof(ProfilerApi);
  void* priv = nullptr;
  void (*destroy_error)(ErrorArgs*);
  void (*error_message)(ErrorArgs*);
  void* error_code = nullptr;
  const char* (*create)(CreateArgs*);
  const char* (*destroy)(ProfilerArgs*);
  const char* (*start)(ProfilerArgs*);
  const char* (*stop)(ProfilerArgs*);
  const char* (*collect)(ProfilerArgs*);
};

enum class Phase : uint8_t { kAbsent, kCreated, kStarted, kStopped };

Phase phase = Phase::kAbsent;
bool is_taken = false;
auto& space = *new std::string;

const char* go(Phase from, Phase to) {
  if (phase != from) abort_because("the profiler was called out of order, or a second one was made");
  phase = to;
  return nullptr;
}

const char* collect(ProfilerArgs* args) {
  if (args->buffer != nullptr) std::memcpy(args->buffer, space.data(), space.size());
  args->buffer_size = space.size();
  return go(Phase::kStopped, Phase::kStopped);
}

constexpr ProfilerApi kProfilerApi{
    .destroy_error = [](ErrorArgs* /*args*/) {},
    .error_message =
        [](ErrorArgs* args) { args->message = args->error, args->message_size = std::strlen(args->error); },
    .create = [](CreateArgs* /*args*/) { return go(Phase::kAbsent, Phase::kCreated); },
    .destroy = [](ProfilerArgs* /*args*/) { return go(phase, Phase::kAbsent); },
    .start =
        [](ProfilerArgs* /*args*/) {
          return is_taken ? "another tool has the device's counters" : go(Phase::kCreated, Phase::kStarted);
        },
    .stop = [](ProfilerArgs* /*args*/) { return go(Phase::kStarted, Phase::kStopped); },
    .collect = collect};

struct ProfilerExtension {
  PJRT_Extension_Base base;
  const ProfilerApi* api;
};

const ProfilerApi* profiler_of(const char* plugin) {
  void* const library = dlopen(plugin, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) abort_because(dlerror());
  const PJRT_Api* const api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
  for (const auto* next = api->extension_start; next != nullptr; next = next->next) {
    if (next->type == PJRT_Extension_Type_Profiler)
      return reinterpret_cast<const ProfilerExtension*>(next)->api;
  }
  abort_because("that plugin has no profiler");
}

}  // namespace

void wrap_profiler(PJRT_Api& api) {
  const char* const lender = std::getenv("STRICT_PROFILER_FROM");
  static ProfilerExtension extension{{sizeof(ProfilerExtension), PJRT_Extension_Type_Profiler, nullptr},
                                     lender != nullptr ? profiler_of(lender) : &kProfilerApi};
  api.extension_start = &extension.base;
}

// A serialized XSpace.
STRICT_EXPORT void strict_set_profile(const char* bytes, int size) { space.assign(bytes, size); }

// While this is set, the profiler does not start.
STRICT_EXPORT void strict_take_profiler(bool takes) { is_taken = takes; }

}  // namespace strict
