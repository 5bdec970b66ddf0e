#include "backends/cuda/backend.h"

#include "backends/cuda/cudnn_call.h"
#include "backends/cuda/rewrites.h"
#include "base/settings.h"
#include "hlo/partitioning.h"

namespace lazuli::cuda {

// XLA's default schedule awaits each collective as soon as it has started it.
void Rewrites::fit_options(pjrt::Options& options) const {
  if (is_partitioned_)
    options.merge(compile::fitted_to_xla_flags({{"xla_gpu_enable_latency_hiding_scheduler", true}}));
}

hlo::Target Backend::target() const {
  // Every convolution goes to cuDNN, which has none of integers beyond int8.
  return {.platform = "cuda",
          .model = model_,
          .has = {.integer_convolutions = false,
                  .float8_matmuls = true,
                  .fused_attention = settings::flag("LAZULI_CUDNN_ATTENTION"),
                  .host_memory = true},
          .needs = {.products_kept_apart = true,
                    .small_parts_joined_in_groups = true,
                    .shared_numbers_relayed = true,
                    .wrong_splits = hlo::kWrongSplitsOfXla}};
}

std::unique_ptr<compile::ProgramRewrites> Backend::rewrites(const tape::Graph& graph) const {
  return std::make_unique<Rewrites>(graph);
}

void Backend::start(const pjrt::Plugin& plugin, const std::string& /*library*/) {
  teach_to_split_cudnn_calls(plugin);
}

}  // namespace lazuli::cuda
