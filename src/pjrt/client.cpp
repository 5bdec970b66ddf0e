#include "pjrt/client.h"

#include <span>
#include <string_view>
#include <vector>

namespace lazuli::pjrt {
namespace {

PJRT_NamedValue named_value(const std::string& name, const OptionValue& value) {
  PJRT_NamedValue named{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                        .name = name.data(),
                        .name_size = name.size(),
                        .value_size = 1};
  if (const auto* flag = std::get_if<bool>(&value)) {
    named.type = PJRT_NamedValue_kBool;
    named.bool_value = *flag;
  } else if (const auto* number = std::get_if<int64_t>(&value)) {
    named.type = PJRT_NamedValue_kInt64;
    named.int64_value = *number;
  } else {
    const auto& text = std::get<std::string>(value);
    named.type = PJRT_NamedValue_kString;
    named.string_value = text.data();
    named.value_size = text.size();
  }
  return named;
}

std::shared_ptr<PJRT_Client> create(const Plugin& plugin, const Options& options) {
  std::vector<PJRT_NamedValue> named;
  for (const auto& [name, value] : options) named.push_back(named_value(name, value));
  return {LAZULI_PJRT_CALL(plugin, Client_Create, .create_options = named.data(), .num_options = named.size())
              .client,
          [&plugin](PJRT_Client* client) { LAZULI_PJRT_RELEASE(plugin, Client_Destroy, .client = client); }};
}

}  // namespace

Client::Client(const Plugin& plugin, const Options& options)
    : plugin_(plugin), handle_(create(plugin, options)) {
  const auto found = LAZULI_PJRT_CALL(plugin, Client_AddressableDevices, .client = handle_.get());
  for (PJRT_Device* device : std::span(found.addressable_devices, found.num_addressable_devices)) {
    devices_.emplace_back(plugin, handle_.get(), device);
  }
}

std::string Client::platform_version() const {
  const auto version = LAZULI_PJRT_CALL(plugin_, Client_PlatformVersion, .client = handle_.get());
  return {version.platform_version, version.platform_version_size};
}

std::unique_ptr<Executable> Client::compile(std::string text, const Options& overrides,
                                            const Partitioning& partitioning) const {
  constexpr std::string_view kFormat = "mlir";
  const PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE,
                             .code = text.data(),
                             .code_size = text.size(),
                             .format = kFormat.data(),
                             .format_size = kFormat.size()};
  const std::string options = serialize_compile_options(overrides, partitioning);
  const auto compiled =
      LAZULI_PJRT_CALL(plugin_, Client_Compile, .client = handle_.get(), .program = &program,
                       .compile_options = options.data(), .compile_options_size = options.size());
  return std::make_unique<Executable>(plugin_, compiled.executable);
}

std::unique_ptr<Executable> Client::load(std::string_view serialized) const {
  const auto loaded = LAZULI_PJRT_CALL(plugin_, Executable_DeserializeAndLoad, .client = handle_.get(),
                                       .serialized_executable = serialized.data(),
                                       .serialized_executable_size = serialized.size());
  return std::make_unique<Executable>(plugin_, loaded.loaded_executable);
}

}  // namespace lazuli::pjrt
