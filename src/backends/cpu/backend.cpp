#include "backends/cpu/backend.h"

#include "backends/cpu/block_cache.h"
#include "backends/cpu/code_pages.h"
#include "backends/cpu/ffi.h"
#include "backends/cpu/kernels/families.h"
#include "backends/cpu/rewrites/rewrites.h"
#include "backends/cpu/spread/device_calls.h"
#include "backends/cpu/spread/own_part.h"
#include "backends/cpu/work_arounds.h"
#include "base/settings.h"

namespace lazuli::cpu {
namespace {

bool multiplies_bfloat16() {
  return settings::is_set("LAZULI_NATIVE_BF16") ? settings::flag("LAZULI_NATIVE_BF16")
                                                : has_bfloat16_instructions();
}

}  // namespace

hlo::Target Backend::target() const {
  is_off(Family::kMatmul);  // So that a misspelt name is refused here, and not in a compile.
  hlo::Target target{.platform = "cpu",
                     .has = {.wide_scalars = true,
                             .narrow_matmuls = false,
                             .kernels = settings::flag("LAZULI_KERNELS"),
                             .bfloat16_kernels = multiplies_bfloat16()},
                     .needs = kForRightResults};
  target.needs.channels_last = true;
  target.needs.long_functions_in_stages = true;
  target.needs.small_parts_joined_in_groups = true;
  target.needs.scalar_positions_hidden = true;
  target.needs.small_blocks = true;
  return target;
}

std::unique_ptr<compile::ProgramRewrites> Backend::rewrites(const tape::Graph& graph) const {
  return std::make_unique<Rewrites>(graph);
}

pjrt::Options Backend::compile_options() const {
  pjrt::Options options = with_right_results(runtime::Backend::compile_options());
  // XLA's own reductions are scalar loops. See rewrites/reductions.cpp for what keeps these accurate.
  options[kXnnpackOption] = std::string("LIBRARY_FUSION_TYPE_REDUCE");
  options["xla_cpu_prefer_vector_width"] = int64_t{512};
  return options;
}

// The plugin cannot serialize a program with one of XNNPACK's fusions.
pjrt::Options Backend::storable(pjrt::Options options) const {
  options.erase(kXnnpackOption);
  return options;
}

void Backend::start(const pjrt::Plugin& plugin, const std::string& library) {
  if (settings::flag("LAZULI_CACHE_BLOCKS")) cache_freed_blocks(library);
  register_handlers(plugin);
  library_ = library;
}

void Backend::release_compiler() const {
  if (!library_.empty()) release_code_pages(library_);
}

compile::MeshCompiler Backend::join_devices(pjrt::Client& client,
                                            const std::shared_ptr<runtime::Peers>& peers) {
  const int64_t own = std::ssize(client.devices()), all = own * peers->size();
  connect_devices(std::static_pointer_cast<Peers>(peers), own);
  auto stand_in = std::make_shared<pjrt::Client>(client.devices().front().plugin(),
                                                 pjrt::NamedValues{{"cpu_device_count", all}});
  std::vector<int64_t> ids = stand_in->device_ids();
  return {std::move(ids), std::move(stand_in), with_device_calls};
}

void Backend::note_large_program_ended() const { expect_freed_blocks(); }

}  // namespace lazuli::cpu
