// What XLA's CPU compiler needs for right results, whoever built the plugin and whatever it is called.
#pragma once

#include <memory>

#include "hlo/partitioning.h"
#include "runtime/backend.h"

namespace lazuli::cpu {

constexpr hlo::Target::WorkArounds kForRightResults = [] {
  hlo::Target::WorkArounds needs{.barrier_on_matrix_parameters = true,
                                 .barrier_on_slice_updates = true,
                                 .bfloat16_moves_as_integers = true,
                                 .products_kept_apart = true,
                                 .wrong_splits = hlo::kWrongSplitsOfXla};
  needs.wrong_splits.fourier_batches = true;
  return needs;
}();

bool has_bfloat16_instructions();

pjrt::Options with_right_results(pjrt::Options options);

// Takes back one of those options, unless the user has chosen another value for it.
void allow_bfloat16_instructions(pjrt::Options& options);

// They rewrite nothing, and only fit the options.
class LoopGuard : public compile::ProgramRewrites {
 public:
  explicit LoopGuard(const tape::Graph& graph);
  void note_function(const hlo::Builder& builder) override;
  void fit_options(pjrt::Options& options) const override;

 private:
  bool has_hard_loop_;
};

// For a plugin that compiles on the CPU and stands in for another device. That compiler refuses moves to
// the host's memory, so the plugin has such only if it deals with them itself.
std::unique_ptr<runtime::Backend> with_work_arounds(std::unique_ptr<runtime::Backend> imitated,
                                                    bool has_host_memory);

}  // namespace lazuli::cpu
