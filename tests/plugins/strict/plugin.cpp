// The table of entries, and what the plugin says of itself.
#include <dlfcn.h>

#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "strict.h"

namespace strict {
namespace {

// Those of the latest client. A process has one.
auto& current_options = *new Options;

bool read_option(const PJRT_NamedValue& option, Options& read) {
  const auto is = [&](std::string_view name, PJRT_NamedValue_Type type) {
    return std::string_view(option.name, option.name_size) == name && option.type == type;
  };
  if (is("platform_name", PJRT_NamedValue_kString)) {
    read.platform_name.assign(option.string_value, option.value_size);
  } else if (is("memory_limit", PJRT_NamedValue_kInt64)) {
    read.memory_limit = option.int64_value;
  } else if (is("event_delay_microseconds", PJRT_NamedValue_kInt64)) {
    read.event_delay_microseconds = option.int64_value;
  } else if (is("tpu_types", PJRT_NamedValue_kBool)) {
    read.tpu_types = option.bool_value;
  } else {
    return false;
  }
  return true;
}

PJRT_Error* create_client(PJRT_Client_Create_Args* args) {
  Options read;
  std::vector<PJRT_NamedValue> others;
  for (const PJRT_NamedValue& option : std::span(args->create_options, args->num_options)) {
    if (!read_option(option, read)) others.push_back(option);
  }
  current_options = std::move(read);
  PJRT_Client_Create_Args passed = *args;
  passed.create_options = others.data();
  passed.num_options = others.size();
  PJRT_Error* const error = cpu().PJRT_Client_Create(&passed);
  args->client = passed.client;
  return error;
}

PJRT_Error* platform_name(PJRT_Client_PlatformName_Args* args) {
  args->platform_name = options().platform_name.data();
  args->platform_name_size = options().platform_name.size();
  return nullptr;
}

// Whatever the platform is called, its compiler is the CPU's, and needs that one's work-arounds.
PJRT_Error* attributes(PJRT_Plugin_Attributes_Args* args) {
  static const auto& all = *[] {
    const auto found = STRICT_ASK(Plugin_Attributes);
    auto* const values = new std::vector(found.attributes, found.attributes + found.num_attributes);
    using Texts = std::pair<const char*, const char*>;
    for (const auto& [name, value] :
         {Texts{"lazuli_compiler", "cpu"}, Texts{"lazuli_host_memory", "pinned_host"}}) {
      values->push_back({.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                         .name = name,
                         .name_size = std::strlen(name),
                         .type = PJRT_NamedValue_kString,
                         .string_value = value,
                         .value_size = std::strlen(value)});
    }
    return values;
  }();
  args->attributes = all.data();
  args->num_attributes = all.size();
  return nullptr;
}

PJRT_Api wrapped_api() {
  PJRT_Api api = cpu();
  api.PJRT_Client_Create = create_client;
  api.PJRT_Client_PlatformName = platform_name;
  api.PJRT_Plugin_Attributes = attributes;
  wrap_errors(api);
  wrap_events(api);
  wrap_buffers(api);
  wrap_profiler(api);  // Without the FFI's extension, nobody can register a custom call.
  wrap_programs(api);
  return api;
}

}  // namespace

const Options& options() { return current_options; }

const PJRT_Api& cpu() {
  static const PJRT_Api* const api = [] {
    void* const library = dlopen(CPU_PLUGIN, RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) abort_because(dlerror());
    return reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
  }();
  return *api;
}

STRICT_EXPORT const PJRT_Api* GetPjrtApi() {
  static const PJRT_Api api = wrapped_api();
  return &api;
}

}  // namespace strict
