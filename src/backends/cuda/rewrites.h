// The forms of operations that only a GPU has. hlo/rewrites.h says what each function gets and gives.
#pragma once

#include "compile/codegen.h"

namespace lazuli::cuda {

class Rewrites final : public compile::ProgramRewrites {
 public:
  explicit Rewrites(const tape::Graph& graph) : is_partitioned_(graph.partitions > 1) {}

  void fit_options(pjrt::Options& options) const override;

  hlo::Values attention(const hlo::AttentionOperands& operands) override;
  hlo::Values attention_gradient(const hlo::AttentionOperands& operands, hlo::Value grad, hlo::Value result,
                                 hlo::Value logsumexp) override;

 private:
  bool is_partitioned_;
};

}  // namespace lazuli::cuda
