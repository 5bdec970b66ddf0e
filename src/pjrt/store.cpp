#include "pjrt/store.h"

#include <algorithm>
#include <exception>
#include <string_view>
#include <thread>

#include "base/error.h"

namespace lazuli::pjrt {
namespace {

template <typename Args>
PJRT_Error* refuse(const Args& args, PJRT_Error_Code code, std::string_view message) {
  return (*args.callback_error)(code, message.data(), message.size());
}

// No exception may cross into the plugin.
template <typename Args, typename Serve>
PJRT_Error* answer(Args& args, Serve serve) noexcept {
  try {
    return serve(*static_cast<Store*>(args.user_arg), std::string(args.key, args.key_size));
  } catch (const std::exception& error) {
    return refuse(args, PJRT_Error_Code_UNAVAILABLE, error.what());
  }
}

template <typename Args>
PJRT_Error* give(Args& args, const std::string& value) {
  args.value = new char[value.size()];
  args.value_size = value.size();
  args.value_deleter_callback = [](char* copy) { delete[] copy; };
  std::ranges::copy(value, args.value);
  return nullptr;
}

PJRT_Error* on_get(PJRT_KeyValueGetCallback_Args* args) {
  return answer(*args, [&](Store& store, const std::string& key) {
    // XLA narrows an endless timeout to an int, which leaves it negative.
    const std::chrono::milliseconds timeout(static_cast<unsigned>(args->timeout_in_ms));
    if (const auto value = store.wait_for(key, timeout)) return give(*args, *value);
    return refuse(*args, PJRT_Error_Code_DEADLINE_EXCEEDED, fmt::format("no rank set '{}' in time", key));
  });
}

PJRT_Error* on_try_get(PJRT_KeyValueTryGetCallback_Args* args) {
  return answer(*args, [&](Store& store, const std::string& key) {
    if (const auto value = store.find(key)) return give(*args, *value);
    return refuse(*args, PJRT_Error_Code_NOT_FOUND, fmt::format("no rank has set '{}'", key));
  });
}

PJRT_Error* on_put(PJRT_KeyValuePutCallback_Args* args) {
  return answer(*args, [&](Store& store, const std::string& key) -> PJRT_Error* {
    store.put(key, {args->value, args->value_size});
    return nullptr;
  });
}

}  // namespace

// By polling, since a store that is waited on serves no other thread.
std::optional<std::string> Store::wait_for(const std::string& key, std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  std::optional<std::string> value;
  while (!(value = find(key)) && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  return value;
}

void Store::offer_to(PJRT_Client_Create_Args& args) {
  args.kv_get_callback = on_get;
  args.kv_try_get_callback = on_try_get;
  args.kv_put_callback = on_put;
  args.kv_get_user_arg = args.kv_try_get_user_arg = args.kv_put_user_arg = this;
}

}  // namespace lazuli::pjrt
