#include "graph/platform.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/process.h"
#include "base/settings.h"
#include "hlo/module.h"

namespace lazuli::graph {
namespace {

// PyTorch keeps a device's index in a signed byte.
constexpr int64_t kMaxDevices = 127;
constexpr int64_t kMaxRanks = std::numeric_limits<int32_t>::max();

struct Sources {
  std::string cpu_library;
  Platform::Finder finder;
};

std::mutex sources_mutex;
// Not destroyed at exit, since the finder may hold a Python object.
const Sources* sources = nullptr;

Sources current_sources() {
  const std::scoped_lock lock(sources_mutex);
  require(sources != nullptr, "no PJRT plugin is known before torch_xla is imported");
  return *sources;
}

// The number of TPU devices that the CPU stands in for, or 0.
int64_t emulated_tpu_count() { return settings::integer("LAZULI_EMULATE_TPU", 0, 0, kMaxDevices); }

int64_t cpu_device_count() {
  const int64_t ranks = settings::text("RANK") ? settings::integer("WORLD_SIZE", 1, 1, kMaxRanks) : 1;
  if (ranks == 1) return Platform::requested_device_count();
  // One of several ranks has one device, and its share of the cores. The plugin sizes its pool by this
  // variable.
  const int64_t neighbours = settings::integer("LOCAL_WORLD_SIZE", ranks, 1, kMaxRanks);
  setenv("PJRT_NPROC", fmt::to_string(std::max<int64_t>(process::cores() / neighbours, 1)).c_str(),
         /*replace=*/0);
  return 1;
}

Platform own_cpu(std::string library) {
  return {
      .library = std::move(library),
      .client_options = {{"cpu_device_count", cpu_device_count()}},
      // XLA's own reductions are scalar loops. See hlo::reduce_sum for what keeps these accurate.
      .compile_options = {{"xla_cpu_experimental_xnn_fusion_type", std::string("LIBRARY_FUSION_TYPE_REDUCE")},
                          {"xla_cpu_prefer_vector_width", int64_t{512}}},
      .is_own_cpu = true};
}

// Results are wrong without these, whoever built the plugin and whatever it is called.
pjrt::Options options_for_right_results(const std::string& platform_name) {
  // XLA would skip the rounding of 16-bit intermediates.
  pjrt::Options options{{"xla_allow_excess_precision", false}};
  if (platform_name != "cpu") return options;
  // The fast maximum and minimum drop NaN.
  options["xla_cpu_enable_fast_min_max"] = false;
#ifdef __x86_64__
  // LLVM holds a bfloat16 as a float32 between blocks, and with these instructions a mere copy loses
  // subnormals.
  if (__builtin_cpu_supports("avx512bf16") != 0)
    options["xla_cpu_max_isa"] = std::string(kIsaWithoutBFloat16);
#endif
  // This pass drops optimization barriers before fusion. Checkpoints and in-place writes rely on them.
  options["xla_disable_hlo_passes"] = std::string("cse_barrier_expander");
  return options;
}

}  // namespace

Platform Platform::from_settings() {
  const auto [cpu_library, find] = current_sources();
  const bool has_path = settings::text("PJRT_LIBRARY_PATH").has_value();
  const std::string type = settings::text("PJRT_DEVICE").value_or(has_path ? "LIBRARY" : "CPU");
  const bool is_cpu = type == "CPU" || (type == "TPU" && emulated_tpu_count() > 0);
  Platform platform =
      is_cpu ? own_cpu(has_path || cpu_library.empty() ? find("CPU").library : cpu_library) : find(type);
  platform.device_type = type;
  return platform;
}

void Platform::set_finder(std::string cpu_library, Finder finder) {
  const std::scoped_lock lock(sources_mutex);
  delete std::exchange(sources, new Sources{std::move(cpu_library), std::move(finder)});
}

pjrt::Client Platform::connect() {
  const pjrt::Plugin& plugin = pjrt::Plugin::load(library);
  pjrt::Client client(plugin, client_options, job);
  require(std::ssize(client.devices()) <= kMaxDevices,
          "the PJRT plugin {} has {} devices, and PyTorch can name {}", library, client.devices().size(),
          kMaxDevices);
  compile_options.merge(options_for_right_results(client.platform_name()));
  hlo::backend_widens_bfloat16 = client.platform_name() == "cpu";
  joins_ranks = !client.replica_device_ids().empty();
  description = pjrt::attributes_of(plugin);
  description["api_version"] = plugin.api_version();
  description["platform_name"] = client.platform_name();
  description["platform_version"] = client.platform_version();
  return client;
}

int64_t Platform::requested_device_count() {
  const int64_t emulated = emulated_tpu_count();
  return emulated > 0 ? emulated : settings::integer("CPU_NUM_DEVICES", 1, 1, kMaxDevices);
}

}  // namespace lazuli::graph
