#include "backends/selection.h"

#include <utility>

#include "backends/cpu/platform.h"
#include "backends/cpu/replay.h"
#include "backends/cpu/work_arounds.h"
#include "backends/cuda/backend.h"
#include "backends/tpu/backend.h"
#include "hlo/partitioning.h"

namespace lazuli::backends {
namespace {

using runtime::Platform;

bool says(const Platform& platform, const std::string& attribute, const std::string& text) {
  const auto found = platform.description.find(attribute);
  return found != platform.description.end() && found->second == pjrt::NamedValue(text);
}

std::string platform_of(const Platform& platform) {
  if (says(platform, "platform_name", "cuda") || platform.device_type == "CUDA") return "cuda";
  if (says(platform, "platform_name", "tpu") || platform.device_type == "TPU") return "tpu";
  return "generic";
}

// For a vendor's plugin that is built on XLA, and so has its partitioner.
class XlaBackend final : public runtime::Backend {
 public:
  hlo::Target target() const override { return {.needs = {.wrong_splits = hlo::kWrongSplitsOfXla}}; }
};

std::unique_ptr<runtime::Backend> backend_of_plugin(const Platform& platform, pjrt::Client& client) {
  auto backend = backend_for(platform_of(platform), client.devices().front().kind());
  if (platform_of(platform) == "generic" && platform.description.contains("xla_version"))
    backend = std::make_unique<XlaBackend>();
  // With this attribute, a plugin that wraps the CPU's under another name says so.
  const bool compiles_on_cpu =
      says(platform, "platform_name", "cpu") || says(platform, "lazuli_compiler", "cpu");
  if (compiles_on_cpu)
    backend = cpu::with_work_arounds(std::move(backend), says(platform, "lazuli_host_memory", "pinned_host"));
  backend->replay = cpu::replay_on_host;
  return backend;
}

}  // namespace

std::unique_ptr<runtime::Backend> backend_for(const std::string& platform, const std::string& model) {
  if (platform == "cuda") return std::make_unique<cuda::Backend>(model);
  if (platform == "tpu") return std::make_unique<tpu::Backend>(model);
  require(platform == "generic", ErrorKind::kValue, "the platform must be generic, cuda or tpu, but is '{}'",
          platform);
  return std::make_unique<runtime::GenericBackend>();
}

Platform with_backend(Platform platform) {
  if (cpu::serves(platform.device_type)) return cpu::with_backend(std::move(platform));
  platform.make_backend = backend_of_plugin;
  return platform;
}

}  // namespace lazuli::backends
