#include "graph/runtime.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <limits>
#include <map>
#include <mutex>
#include <ranges>
#include <utility>

#include "base/process.h"
#include "base/settings.h"
#include "pjrt/block_cache.h"

namespace lazuli::graph {
namespace {

// PyTorch keeps a device's index in a signed byte.
constexpr int64_t kMaxDevices = 127;
constexpr int64_t kMaxRanks = std::numeric_limits<int32_t>::max();

struct KnownPlugin {
  std::string path;
  std::string package;
};

std::mutex start_mutex;
std::atomic<Runtime*> started = nullptr;

std::map<std::string, KnownPlugin>& known_plugins() {
  static std::map<std::string, KnownPlugin> plugins;
  return plugins;
}

std::string plugin_path(const std::string& device_type) {
  if (auto path = settings::text("PJRT_LIBRARY_PATH")) return *std::move(path);
  const auto known = known_plugins().find(device_type);
  require(known != known_plugins().end(),
          "PJRT_DEVICE is '{}', which is not a known device type; use {}, or name the device's plugin in "
          "PJRT_LIBRARY_PATH",
          device_type, fmt::join(std::views::keys(known_plugins()), " or "));
  require(!known->second.path.empty(), "the PJRT plugin for {} is not installed; run: pip install {}",
          device_type, known->second.package);
  return known->second.path;
}

pjrt::Options client_options(const std::string& device_type) {
  if (device_type != "CPU") return {};
  if (!settings::text("RANK") || settings::integer("WORLD_SIZE", 1, 1, kMaxRanks) == 1) {
    return {{"cpu_device_count", Runtime::requested_device_count()}};
  }
  // One of several ranks has one device, and its share of the cores. The plugin sizes its pool by this
  // variable.
  const int64_t neighbours =
      settings::integer("LOCAL_WORLD_SIZE", settings::integer("WORLD_SIZE", 1, 1, kMaxRanks), 1, kMaxRanks);
  setenv("PJRT_NPROC", fmt::to_string(std::max<int64_t>(process::cores() / neighbours, 1)).c_str(),
         /*replace=*/0);
  return {{"cpu_device_count", int64_t{1}}};
}

pjrt::Options compile_options(const std::string& device_type) {
  // XLA would skip the rounding of 16-bit intermediates.
  pjrt::Options options{{"xla_allow_excess_precision", false}};
  if (device_type != "CPU") return options;
  // The fast maximum and minimum drop NaN.
  options["xla_cpu_enable_fast_min_max"] = false;
  // XLA's own reductions are scalar loops. See hlo::reduce_sum for what keeps these accurate.
  options["xla_cpu_experimental_xnn_fusion_type"] = std::string("LIBRARY_FUSION_TYPE_REDUCE");
  // This pass drops optimization barriers before fusion. Checkpoints and in-place writes rely on them.
  options["xla_disable_hlo_passes"] = std::string("cse_barrier_expander");
  return options;
}

int64_t memory_limit_of(pjrt::Client& client, const std::string& device_type) {
  require(!client.devices().empty(), "the PJRT plugin for {} found no device", device_type);
  return client.devices().front().memory_limit().value_or(
      device_type == "CPU" ? process::memory_bytes() : std::numeric_limits<int64_t>::max());
}

}  // namespace

Runtime::Runtime(std::string device_type)
    : device_type_(std::move(device_type)),
      client_(pjrt::Plugin::load(plugin_path(device_type_)), client_options(device_type_)),
      memory_limit_(memory_limit_of(client_, device_type_)),
      compiler_(client_, compile_options(device_type_), memory_limit_) {
  for (pjrt::Device& hardware : client_.devices()) devices_.emplace_back(device_count(), hardware, compiler_);
  if (device_type_ == "CPU" && settings::choice("LAZULI_CACHE_BLOCKS", {"1", "0"}) == "1")
    pjrt::cache_freed_blocks(plugin_path(device_type_));
  process::watch_for_forks();
}

Runtime& Runtime::get() {
  if (Runtime* runtime = if_started()) [[likely]] {
    return *runtime;
  }
  const std::scoped_lock lock(start_mutex);
  if (if_started() == nullptr) started = new Runtime(settings::text("PJRT_DEVICE").value_or("CPU"));
  return *started;
}

int64_t Runtime::requested_device_count() { return settings::integer("CPU_NUM_DEVICES", 1, 1, kMaxDevices); }

Runtime* Runtime::if_started() { return started.load(std::memory_order_acquire); }

void Runtime::register_plugin(const std::string& device_type, const std::string& path,
                              const std::string& package) {
  const std::scoped_lock lock(start_mutex);
  known_plugins()[device_type] = {path, package};
}

Device& Runtime::device(int64_t index) {
  require(0 <= index && index < device_count(), ErrorKind::kIndex,
          "the device xla:{} is out of range: this process has {} XLA device{}{}", index, device_count(),
          device_count() == 1 ? "" : "s", device_type_ == "CPU" ? " (CPU_NUM_DEVICES sets the number)" : "");
  return devices_[index];
}

}  // namespace lazuli::graph
