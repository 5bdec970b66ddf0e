#include "backends/cpu/work_arounds.h"

#include <algorithm>
#include <array>
#include <utility>

namespace lazuli::cpu {
namespace {

constexpr const char* kIsaOption = "xla_cpu_max_isa";
constexpr const char* kIsaWithoutBFloat16 = "AVX512_VNNI";

class StandIn final : public runtime::Backend {
 public:
  StandIn(std::unique_ptr<runtime::Backend> imitated, bool has_host_memory)
      : imitated_(std::move(imitated)), has_host_memory_(has_host_memory) {}

  hlo::Target target() const override {
    hlo::Target target = imitated_->target();
    target.needs = kForRightResults;
    target.has.ragged_matmuls = false;
    target.has.host_memory = has_host_memory_;
    return target;
  }

  std::unique_ptr<compile::ProgramRewrites> rewrites(const tape::Graph& graph) const override {
    return std::make_unique<LoopGuard>(graph);
  }

  pjrt::Options compile_options() const override { return with_right_results(Backend::compile_options()); }

 private:
  std::unique_ptr<runtime::Backend> imitated_;
  bool has_host_memory_;
};

}  // namespace

bool has_bfloat16_instructions() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16") != 0;
#else
  return false;
#endif
}

pjrt::Options with_right_results(pjrt::Options options) {
  // The fast maximum and minimum drop NaN.
  options["xla_cpu_enable_fast_min_max"] = false;
  // LLVM holds a bfloat16 as a float32 between blocks, and with these instructions a mere copy loses
  // subnormals.
  if (has_bfloat16_instructions()) options[kIsaOption] = std::string(kIsaWithoutBFloat16);
  // This pass drops optimization barriers before fusion. Checkpoints and in-place writes rely on them.
  compile::disable_passes(options, "cse_barrier_expander");
  return options;
}

void allow_bfloat16_instructions(pjrt::Options& options) {
  const auto limit = options.find(kIsaOption);
  if (limit != options.end() && limit->second == pjrt::Options::mapped_type(std::string(kIsaWithoutBFloat16)))
    options.erase(limit);
}

LoopGuard::LoopGuard(const tape::Graph& graph)
    : has_hard_loop_(std::ranges::any_of(
          graph.ops, [](const tape::OpRef& op) { return op->role == tape::Op::Role::kCall; })) {}

void LoopGuard::note_function(const hlo::Builder& builder) {
  const auto is_hard = [](const std::string& body) {
    return std::ranges::any_of(
        std::array{"optimization_barrier", "custom_call", "func.call", "stablehlo.reduce", "dot_general"},
        [&](const char* op) { return body.find(op) != std::string::npos; });
  };
  has_hard_loop_ |= std::ranges::any_of(builder.nodes(), [&](const hlo::Node& node) {
    return node.op == "stablehlo.while" && std::ranges::any_of(node.regions, is_hard);
  });
}

// XLA makes one kernel of a small loop, and then fails on the barriers and library calls in it.
void LoopGuard::fit_options(pjrt::Options& options) const {
  if (has_hard_loop_) compile::disable_passes(options, "small-while-loop-hoisting");
}

std::unique_ptr<runtime::Backend> with_work_arounds(std::unique_ptr<runtime::Backend> imitated,
                                                    bool has_host_memory) {
  return std::make_unique<StandIn>(std::move(imitated), has_host_memory);
}

}  // namespace lazuli::cpu
