#include "pjrt/plugin.h"

#include <dlfcn.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "base/process.h"

namespace lazuli::pjrt {
namespace {

// This version reordered the table of entries.
constexpr int kOldestMinorVersion = 57;

void check_version(const PJRT_Api& api, const std::string& path) {
  require(api.struct_size >= PJRT_STRUCT_SIZE(PJRT_Api, pjrt_api_version) &&
              api.pjrt_api_version.struct_size >= PJRT_Api_Version_STRUCT_SIZE,
          "the PJRT plugin {} is too old or damaged: its table of {} bytes has no API version", path,
          api.struct_size);
  const int major = api.pjrt_api_version.major_version, minor = api.pjrt_api_version.minor_version;
  require(
      major == PJRT_API_MAJOR && minor >= kOldestMinorVersion,
      "the PJRT plugin {0} is too {1}: it has API version {2}.{3}, and Lazuli needs {4}.{5} or a later {4}.x",
      path, major > PJRT_API_MAJOR ? "new" : "old", major, minor, PJRT_API_MAJOR, kOldestMinorVersion);
}

// Those without which no program can run. Any other is missed when it is first needed.
void check_entries(const PJRT_Api& api, const std::string& path) {
  std::vector<std::string_view> missing;
  const auto need = [&](auto entry, size_t end, std::string_view name) {
    if (api.struct_size < end || api.*entry == nullptr) missing.push_back(name);
  };
#define LAZULI_NEED(name) need(&PJRT_Api::name, PJRT_STRUCT_SIZE(PJRT_Api, name), #name)
  LAZULI_NEED(PJRT_Error_Destroy);
  LAZULI_NEED(PJRT_Error_Message);
  LAZULI_NEED(PJRT_Error_GetCode);
  LAZULI_NEED(PJRT_Plugin_Initialize);
  LAZULI_NEED(PJRT_Event_Destroy);
  LAZULI_NEED(PJRT_Event_OnReady);
  LAZULI_NEED(PJRT_Client_Create);
  LAZULI_NEED(PJRT_Client_Destroy);
  LAZULI_NEED(PJRT_Client_PlatformName);
  LAZULI_NEED(PJRT_Client_PlatformVersion);
  LAZULI_NEED(PJRT_Client_AddressableDevices);
  LAZULI_NEED(PJRT_Client_Compile);
  LAZULI_NEED(PJRT_Client_BufferFromHostBuffer);
  LAZULI_NEED(PJRT_Device_GetDescription);
  LAZULI_NEED(PJRT_DeviceDescription_Id);
  LAZULI_NEED(PJRT_DeviceDescription_Kind);
  LAZULI_NEED(PJRT_Executable_Destroy);
  LAZULI_NEED(PJRT_LoadedExecutable_Destroy);
  LAZULI_NEED(PJRT_LoadedExecutable_Execute);
  LAZULI_NEED(PJRT_Buffer_Destroy);
  LAZULI_NEED(PJRT_Buffer_Dimensions);
  LAZULI_NEED(PJRT_Buffer_IsOnCpu);
  LAZULI_NEED(PJRT_Buffer_ReadyEvent);
  LAZULI_NEED(PJRT_Buffer_ToHostBuffer);
#undef LAZULI_NEED
  require(missing.empty(), "the PJRT plugin {} lacks {}, which Lazuli needs", path, fmt::join(missing, ", "));
}

const PJRT_Api* open_api(const std::string& path) {
  // XLA reads this as it loads, and would otherwise write progress notes to stderr.
  setenv("TF_CPP_MIN_LOG_LEVEL", "2", /*replace=*/0);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("cannot load the PJRT plugin {}: {}", path, dlerror());
  const auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  if (get_api == nullptr) fail("{} is not a PJRT plugin: it does not export GetPjrtApi", path);
  const PJRT_Api* api = get_api();
  if (api == nullptr) fail("the PJRT plugin {} offers no API", path);
  check_version(*api, path);
  check_entries(*api, path);
  return api;
}

}  // namespace

const Plugin& Plugin::load(const std::string& path) {
  static std::mutex mutex;
  static auto* const loaded = new std::map<std::string, Plugin>;
  const std::scoped_lock lock(mutex);
  if (const auto found = loaded->find(path); found != loaded->end()) return found->second;
  Plugin plugin(path, open_api(path));
  try {
    LAZULI_PJRT_CALL(plugin, Plugin_Initialize);
  } catch (const Error& error) {
    fail("the PJRT plugin {} cannot start: {}", path, error.what());
  }
  return loaded->emplace(path, std::move(plugin)).first->second;
}

std::string Plugin::api_version() const {
  return fmt::format("{}.{}", api_->pjrt_api_version.major_version, api_->pjrt_api_version.minor_version);
}

const PJRT_Extension_Base* Plugin::extension(PJRT_Extension_Type type) const {
  const PJRT_Extension_Base* found = api_->extension_start;
  while (found != nullptr && found->type != type) found = found->next;
  return found;
}

void Plugin::check(PJRT_Error* error) const {
  if (const auto taken = take(error)) throw Error(*taken);
}

void Plugin::when_ready(PJRT_Event* event, std::function<void(std::optional<Error>)> callback) const {
  struct Watch {
    const Plugin* plugin;
    std::shared_ptr<PJRT_Event> event;
    std::function<void(std::optional<Error>)> callback;
  };
  const auto on_ready = [](PJRT_Error* error, void* argument) {
    const std::unique_ptr<Watch> watch(static_cast<Watch*>(argument));
    // First, because the callback may let the client or the process end.
    std::optional<Error> taken = watch->plugin->take(error);
    watch->event.reset();
    watch->callback(std::move(taken));
  };
  // Tenstorrent's plugin aborts if an event goes before its callback has begun.
  const std::shared_ptr<PJRT_Event> owned(
      event, [this](PJRT_Event* done) { LAZULI_PJRT_RELEASE(*this, Event_Destroy, .event = done); });
  auto* const watch = new Watch{this, owned, std::move(callback)};
  try {
    LAZULI_PJRT_CALL(*this, Event_OnReady, .event = event, .callback = on_ready, .user_arg = watch);
  } catch (const Error& error) {
    std::unique_ptr<Watch>(watch)->callback(error);
  }
}

std::shared_ptr<const Completion> Plugin::watch(PJRT_Event* event, std::function<void()> on_finish) const {
  auto completion = std::make_shared<Completion>();
  when_ready(event, [completion, on_finish = std::move(on_finish)](std::optional<Error> error) {
    if (on_finish) on_finish();
    completion->finish(std::move(error));
  });
  return completion;
}

// In a forked child the plugin's locks may be held by threads that no longer exist.
bool Plugin::usable() noexcept { return !process::forked(); }

std::optional<Error> Plugin::take(PJRT_Error* error) const {
  if (error == nullptr) return std::nullopt;
  Padded<PJRT_Error_Message_Args> message{
      {.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE, .error = error}};
  api_->PJRT_Error_Message(&message.fields);
  Padded<PJRT_Error_GetCode_Args> code{{.struct_size = PJRT_Error_GetCode_Args_STRUCT_SIZE, .error = error}};
  destroy(api_->PJRT_Error_GetCode(&code.fields));
  std::string text(message.fields.message, message.fields.message_size);
  // XLA loses the code of an allocation that fails as a program starts.
  bool is_out_of_memory = code.fields.code == PJRT_Error_Code_RESOURCE_EXHAUSTED ||
                          text.find("Out of memory") != std::string::npos;
  destroy(error);
  if (is_out_of_memory) return Error(ErrorKind::kOutOfMemory, fmt::format("{} {}", kOutOfMemoryWords, text));
  return Error(ErrorKind::kRuntime, text);
}

void Plugin::destroy(PJRT_Error* error) const noexcept {
  if (error == nullptr) return;
  Padded<PJRT_Error_Destroy_Args> args{{.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE, .error = error}};
  api_->PJRT_Error_Destroy(&args.fields);
}

}  // namespace lazuli::pjrt
