#include "pjrt/client.h"

#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <string_view>
#include <vector>

namespace lazuli::pjrt {

namespace {

PJRT_Program program_of(std::string& code, std::string_view format) {
  return {.struct_size = PJRT_Program_STRUCT_SIZE,
          .code = code.data(),
          .code_size = code.size(),
          .format = format.data(),
          .format_size = format.size()};
}

}  // namespace

PJRT_Program mlir_program(std::string& text) { return program_of(text, "mlir"); }

PJRT_NamedValue to_plugin(const std::string& name, const NamedValue& value) {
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
  } else if (const auto* fraction = std::get_if<float>(&value)) {
    named.type = PJRT_NamedValue_kFloat;
    named.float_value = *fraction;
  } else if (const auto* numbers = std::get_if<std::vector<int64_t>>(&value)) {
    named.type = PJRT_NamedValue_kInt64List;
    named.int64_array_value = numbers->data();
    named.value_size = numbers->size();
  } else {
    const auto& text = std::get<std::string>(value);
    named.type = PJRT_NamedValue_kString;
    named.string_value = text.data();
    named.value_size = text.size();
  }
  return named;
}

namespace {

NamedValue from_plugin(const PJRT_NamedValue& named) {
  switch (named.type) {
    case PJRT_NamedValue_kBool:
      return named.bool_value;
    case PJRT_NamedValue_kInt64:
      return named.int64_value;
    case PJRT_NamedValue_kFloat:
      return named.float_value;
    case PJRT_NamedValue_kInt64List:
      return std::vector(named.int64_array_value, named.int64_array_value + named.value_size);
    case PJRT_NamedValue_kString:
      return std::string(named.string_value, named.value_size);
  }
  return std::string("(of an unknown type)");
}

NamedValues optional_attributes(auto ask) {
  NamedValues values;
  try {
    const auto found = ask();
    for (const PJRT_NamedValue& named : std::span(found.attributes, found.num_attributes))
      values[{named.name, named.name_size}] = from_plugin(named);
  } catch (const Error&) {
    return {};
  }
  return values;
}

// By the text, since a program may hold modules that we did not write.
bool involves_replicas(std::string_view stablehlo) {
  return std::ranges::any_of(
      std::array{"replica_groups", "source_target_pairs", "replica_id"},
      [&](const char* word) { return stablehlo.find(word) != std::string_view::npos; });
}

std::shared_ptr<PJRT_Client> create(const Plugin& plugin, const NamedValues& options, const Job& job) {
  std::vector<PJRT_NamedValue> named;
  for (const auto& [name, value] : options) named.push_back(to_plugin(name, value));
  PJRT_Client_Create_Args args{.struct_size = PJRT_Client_Create_Args_STRUCT_SIZE,
                               .create_options = named.data(),
                               .num_options = named.size()};
  if (job.plugin_uses_store) job.store->offer_to(args);
  try {
    args = plugin.call(&PJRT_Api::PJRT_Client_Create, offsetof(PJRT_Api, PJRT_Client_Create), "Client_Create",
                       args);
  } catch (const Error& error) {
    fail("the PJRT plugin {} cannot start: {}", plugin.path(), error.what());
  }
  return {args.client, [&plugin, store = job.store](PJRT_Client* client) {
            LAZULI_PJRT_RELEASE(plugin, Client_Destroy, .client = client);
          }};
}

}  // namespace

NamedValues attributes_of(const Plugin& plugin) {
  return optional_attributes([&] { return LAZULI_PJRT_CALL(plugin, Plugin_Attributes); });
}

Client::Client(const Plugin& plugin, const NamedValues& options, const Job& job)
    : plugin_(plugin), handle_(create(plugin, options, job)) {
  const auto found = LAZULI_PJRT_CALL(plugin, Client_AddressableDevices, .client = handle_.get());
  require(found.num_addressable_devices > 0, "the PJRT plugin {} found no device", plugin.path());
  for (PJRT_Device* device : std::span(found.addressable_devices, found.num_addressable_devices)) {
    devices_.emplace_back(plugin, handle_.get(), device);
  }
  if (job.size > 1 && spans_processes()) join_ranks(job);
}

int64_t Client::known_device_count() const {
  return static_cast<int64_t>(LAZULI_PJRT_CALL(plugin_, Client_Devices, .client = handle_.get()).num_devices);
}

std::vector<int64_t> Client::device_ids() const {
  std::vector<int64_t> ids;
  ids.reserve(devices_.size());
  for (const Device& device : devices_) ids.push_back(device.id());
  return ids;
}

NamedValues Client::attributes_of_device(int64_t id) const {
  const auto found =
      LAZULI_PJRT_CALL(plugin_, Client_LookupDevice, .client = handle_.get(), .id = static_cast<int>(id));
  const auto described = LAZULI_PJRT_CALL(plugin_, Device_GetDescription, .device = found.device);
  return optional_attributes([&] {
    return LAZULI_PJRT_CALL(plugin_, DeviceDescription_Attributes,
                            .device_description = described.device_description);
  });
}

// A plugin numbers devices by where they are, which need not be the order of the ranks.
void Client::join_ranks(const Job& job) {
  const auto key_of = [](int64_t rank) { return fmt::format("device of rank {}", rank); };
  job.store->put(key_of(job.rank), fmt::to_string(devices_.front().id()));
  for (int64_t rank = 0; rank < job.size; ++rank) {
    const auto id = job.store->wait_for(key_of(rank), job.timeout);
    if (!id) fail("rank {} did not start its device in time (LAZULI_COLLECTIVE_TIMEOUT)", rank);
    replica_device_ids_.push_back(std::stoll(*id));
  }
  require(std::ssize(std::set(replica_device_ids_.begin(), replica_device_ids_.end())) == job.size,
          "each rank needs a device of its own, but the PJRT plugin {} gave them the devices {}",
          plugin_.path(), replica_device_ids_);
}

std::string Client::platform_name() const {
  const auto name = LAZULI_PJRT_CALL(plugin_, Client_PlatformName, .client = handle_.get());
  return {name.platform_name, name.platform_name_size};
}

std::string Client::platform_version() const {
  const auto version = LAZULI_PJRT_CALL(plugin_, Client_PlatformVersion, .client = handle_.get());
  return {version.platform_version, version.platform_version_size};
}

std::unique_ptr<Executable> Client::compile(std::string text, const Options& overrides,
                                            const Partitioning& partitioning) const {
  return compile(mlir_program(text), serialize_compile_options(overrides, partitioning, replicas_for(text)));
}

// One rank may run a program without collectives alone, and a TPU would wait to launch it on all of its
// devices.
std::vector<int64_t> Client::replicas_for(std::string_view text) const {
  const bool is_alone = !replica_device_ids_.empty() && !involves_replicas(text);
  return is_alone ? std::vector{devices_.front().id()} : replica_device_ids_;
}

std::unique_ptr<Executable> Client::compile_optimized(std::string module, const Options& overrides,
                                                      std::vector<int64_t> device_ids) const {
  return compile(
      program_of(module, "hlo"),
      serialize_compile_options(overrides, {.device_ids = std::move(device_ids), .is_done = true}));
}

std::unique_ptr<Executable> Client::compile(const PJRT_Program& program, const std::string& options) const {
  const auto compiled =
      LAZULI_PJRT_CALL(plugin_, Client_Compile, .client = handle_.get(), .program = &program,
                       .compile_options = options.data(), .compile_options_size = options.size());
  return std::make_unique<Executable>(plugin_, compiled.executable);
}

std::unique_ptr<Executable> Client::load(std::string_view serialized, std::string_view text,
                                         const Options& overrides, const Partitioning& partitioning) const {
  // Where ranks are joined, an executable names the devices that it is for.
  const bool is_assigned = !replica_device_ids_.empty();
  const std::string options =
      is_assigned ? serialize_compile_options(overrides, partitioning, replicas_for(text)) : "";
  const auto loaded = LAZULI_PJRT_CALL(
      plugin_, Executable_DeserializeAndLoad, .client = handle_.get(),
      .serialized_executable = serialized.data(), .serialized_executable_size = serialized.size(),
      .overridden_serialized_compile_options = is_assigned ? options.data() : nullptr,
      .overridden_serialized_compile_options_size = options.size());
  auto executable = std::make_unique<Executable>(plugin_, loaded.loaded_executable);
  if (!is_assigned) return executable;
  const auto found =
      LAZULI_PJRT_CALL(plugin_, LoadedExecutable_AddressableDevices, .executable = loaded.loaded_executable);
  require(std::ranges::count(std::span(found.addressable_devices, found.num_addressable_devices),
                             devices_.front().handle()) > 0,
          "the PJRT plugin {} cannot move a program to another device", plugin_.path());
  return executable;
}

}  // namespace lazuli::pjrt
