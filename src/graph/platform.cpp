#include "graph/platform.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <map>
#include <mutex>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "base/process.h"
#include "base/settings.h"

namespace lazuli::graph {
namespace {

// PyTorch keeps a device's index in a signed byte.
constexpr int64_t kMaxDevices = 127;
constexpr int64_t kMaxRanks = std::numeric_limits<int32_t>::max();

struct KnownPlugin {
  std::string path;
  std::string package;
};

std::mutex plugins_mutex;

std::map<std::string, KnownPlugin>& known_plugins() {
  static std::map<std::string, KnownPlugin> plugins;
  return plugins;
}

// The number of TPU devices that the CPU stands in for, or 0.
int64_t emulated_tpu_count() { return settings::integer("LAZULI_EMULATE_TPU", 0, 0, kMaxDevices); }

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
  const int64_t ranks = settings::text("RANK") ? settings::integer("WORLD_SIZE", 1, 1, kMaxRanks) : 1;
  if (ranks == 1) return {{"cpu_device_count", Platform::requested_device_count()}};
  // One of several ranks has one device, and its share of the cores. The plugin sizes its pool by this
  // variable.
  const int64_t neighbours = settings::integer("LOCAL_WORLD_SIZE", ranks, 1, kMaxRanks);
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

}  // namespace

Platform Platform::from_settings() {
  const std::scoped_lock lock(plugins_mutex);
  const std::string type = settings::text("PJRT_DEVICE").value_or("CPU");
  const std::string real = type == "TPU" && emulated_tpu_count() > 0 ? "CPU" : type;
  return {type, plugin_path(real), graph::client_options(real), graph::compile_options(real), real == "CPU"};
}

void Platform::register_plugin(const std::string& device_type, const std::string& path,
                               const std::string& package) {
  const std::scoped_lock lock(plugins_mutex);
  known_plugins()[device_type] = {path, package};
}

pjrt::Client Platform::connect() const { return {pjrt::Plugin::load(library), client_options}; }

int64_t Platform::requested_device_count() {
  const int64_t emulated = emulated_tpu_count();
  return emulated > 0 ? emulated : settings::integer("CPU_NUM_DEVICES", 1, 1, kMaxDevices);
}

}  // namespace lazuli::graph
