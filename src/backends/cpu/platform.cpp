#include "backends/cpu/platform.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "backends/cpu/backend.h"
#include "backends/cpu/kernels/pool.h"
#include "base/cgroup.h"
#include "base/process.h"
#include "base/settings.h"

namespace lazuli::cpu {
namespace {

constexpr const char* kCountOption = "cpu_device_count";

// The number of TPU devices that the CPU stands in for, or 0.
int64_t emulated_tpu_count() { return settings::integer("LAZULI_EMULATE_TPU"); }

int64_t rank_count() { return settings::is_set("RANK") ? settings::integer("WORLD_SIZE") : 1; }

// The plugin sizes its pool by this variable, and otherwise by the cores that it may run on. But ranks share
// those, and a cgroup may give the time of fewer. And a device that waits in a collective blocks one of the
// pool's threads, so the devices that it waits for must have others to spare.
void size_pool(int64_t ranks, int64_t devices) {
  const int64_t neighbours =
      ranks > 1 && settings::is_set("LOCAL_WORLD_SIZE") ? settings::integer("LOCAL_WORLD_SIZE") : ranks;
  const int64_t share = process::cores() / neighbours, least = devices > 1 ? 2 * devices : 1;
  if (devices > 1) Pool::share_cores(share, devices);
  if (ranks == 1 && !cgroup::limits().cores && share >= least) return;
  setenv("PJRT_NPROC", fmt::to_string(std::max(share, least)).c_str(), /*replace=*/0);
}

}  // namespace

bool serves(const std::string& device_type) {
  return device_type == "CPU" || (device_type == "TPU" && emulated_tpu_count() > 0);
}

int64_t requested_device_count() {
  const int64_t emulated = emulated_tpu_count();
  return emulated > 0 ? emulated : settings::integer("CPU_NUM_DEVICES");
}

runtime::Platform with_backend(runtime::Platform platform) {
  const int64_t ranks = rank_count();
  const auto given = platform.client_options.find(kCountOption);
  const int64_t devices =
      given != platform.client_options.end() ? std::get<int64_t>(given->second) : requested_device_count();
  size_pool(ranks, devices);
  platform.client_options = {{kCountOption, devices}};
  platform.make_backend = [](const runtime::Platform& /*platform*/, pjrt::Client& /*client*/) {
    return std::make_unique<Backend>();
  };
  return platform;
}

}  // namespace lazuli::cpu
