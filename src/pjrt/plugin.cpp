#include "pjrt/plugin.h"

#include <dlfcn.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "base/process.h"

namespace lazuli::pjrt {
namespace {

const PJRT_Api* open_api(const std::string& path) {
  // XLA reads this as it loads, and would otherwise write progress notes to stderr.
  setenv("TF_CPP_MIN_LOG_LEVEL", "2", /*replace=*/0);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("cannot load the PJRT plugin {}: {}", path, dlerror());
  const auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  if (get_api == nullptr) fail("{} is not a PJRT plugin: it does not export GetPjrtApi", path);
  const PJRT_Api* api = get_api();
  if (api == nullptr) fail("the PJRT plugin {} offers no API", path);
  const PJRT_Api_Version& version = api->pjrt_api_version;
  require(version.major_version == PJRT_API_MAJOR,
          "the PJRT plugin {} has API version {}.{}, but major version {} is needed", path,
          version.major_version, version.minor_version, PJRT_API_MAJOR);
  return api;
}

}  // namespace

const Plugin& Plugin::load(const std::string& path) {
  static std::mutex mutex;
  static auto* const loaded = new std::map<std::string, Plugin>;
  const std::scoped_lock lock(mutex);
  if (const auto found = loaded->find(path); found != loaded->end()) return found->second;
  Plugin plugin(path, open_api(path));
  LAZULI_PJRT_CALL(plugin, Plugin_Initialize);
  return loaded->emplace(path, std::move(plugin)).first->second;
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
    std::function<void(std::optional<Error>)> callback;
  };
  const auto on_ready = [](PJRT_Error* error, void* argument) {
    const std::unique_ptr<Watch> watch(static_cast<Watch*>(argument));
    watch->callback(watch->plugin->take(error));
  };
  auto* const watch = new Watch{this, std::move(callback)};
  try {
    LAZULI_PJRT_CALL(*this, Event_OnReady, .event = event, .callback = on_ready, .user_arg = watch);
  } catch (const Error& error) {
    std::unique_ptr<Watch>(watch)->callback(error);
  }
  LAZULI_PJRT_RELEASE(*this, Event_Destroy, .event = event);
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
  PJRT_Error_Message_Args message{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE, .error = error};
  api_->PJRT_Error_Message(&message);
  PJRT_Error_GetCode_Args code{.struct_size = PJRT_Error_GetCode_Args_STRUCT_SIZE, .error = error};
  destroy(api_->PJRT_Error_GetCode(&code));
  Error taken(code.code == PJRT_Error_Code_RESOURCE_EXHAUSTED ? ErrorKind::kOutOfMemory : ErrorKind::kRuntime,
              std::string(message.message, message.message_size));
  destroy(error);
  return taken;
}

void Plugin::destroy(PJRT_Error* error) const noexcept {
  if (error == nullptr) return;
  PJRT_Error_Destroy_Args args{.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE, .error = error};
  api_->PJRT_Error_Destroy(&args);
}

}  // namespace lazuli::pjrt
