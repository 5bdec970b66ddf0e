#include "graph/runtime.h"

#include <atomic>
#include <limits>
#include <mutex>
#include <utility>

#include "base/process.h"
#include "base/settings.h"
#include "pjrt/block_cache.h"

namespace lazuli::graph {
namespace {

std::mutex start_mutex;
std::atomic<Runtime*> started = nullptr;

int64_t memory_limit_of(pjrt::Client& client, const Platform& platform) {
  require(!client.devices().empty(), "the PJRT plugin for {} found no device", platform.device_type);
  return client.devices().front().memory_limit().value_or(
      platform.is_own_cpu ? process::memory_bytes() : std::numeric_limits<int64_t>::max());
}

}  // namespace

Runtime::Runtime(Platform platform)
    : platform_(std::move(platform)),
      client_(platform_.connect()),
      memory_limit_(memory_limit_of(client_, platform_)),
      compiler_(client_, platform_.compile_options, memory_limit_) {
  for (pjrt::Device& hardware : client_.devices()) devices_.emplace_back(device_count(), hardware, compiler_);
  if (platform_.is_own_cpu && settings::choice("LAZULI_CACHE_BLOCKS", {"1", "0"}) == "1")
    pjrt::cache_freed_blocks(platform_.library);
  process::watch_for_forks();
}

Runtime& Runtime::get() {
  if (Runtime* runtime = if_started()) [[likely]] {
    return *runtime;
  }
  Platform platform = Platform::from_settings();
  const std::scoped_lock lock(start_mutex);
  if (if_started() == nullptr) started = new Runtime(std::move(platform));
  return *started;
}

Runtime* Runtime::if_started() { return started.load(std::memory_order_acquire); }

Device& Runtime::device(int64_t index) {
  require(0 <= index && index < device_count(), ErrorKind::kIndex,
          "the device xla:{} is out of range: this process has {} XLA device{}{}", index, device_count(),
          device_count() == 1 ? "" : "s", platform_.is_own_cpu ? " (CPU_NUM_DEVICES sets the number)" : "");
  return devices_[index];
}

}  // namespace lazuli::graph
