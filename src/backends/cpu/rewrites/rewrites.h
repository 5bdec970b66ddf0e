// The CPU's own forms of operations: calls of our kernels, and spellings that XLA's CPU code runs faster.
// hlo/rewrites.h says what each function gets and gives.
#pragma once

#include "backends/cpu/rewrites/kernel_calls.h"
#include "backends/cpu/work_arounds.h"

namespace lazuli::cpu {

// Hands reductions to XNNPACK.
constexpr const char* kXnnpackOption = "xla_cpu_experimental_xnn_fusion_type";

class Rewrites final : public LoopGuard {
  using Dims = hlo::Dims;
  using Value = hlo::Value;
  using Values = hlo::Values;

 public:
  explicit Rewrites(const tape::Graph& graph) : LoopGuard(graph), is_partitioned_(graph.partitions > 1) {}

  void fit_options(pjrt::Options& options) const override;
  void note_sharding(Value x, const hlo::Sharding& sharding) override;
  void note_function(const hlo::Builder& builder) override;
  void note_foreign_functions() override;

  Value sum(Value x, const Dims& axes) override;
  Value float_extreme(Value x, const Dims& axes, bool is_maximum) override;
  Value argmax(Value x, int64_t axis) override;
  Value random_bits(Value key, const hlo::Type& type) override;
  Value trigonometric(Value result) override;
  Value saved_input(Value x, Value grad) override;
  Value moving_slice(Value slice) override;
  Value addition(Value result) override;
  Value replace_slices(Value x, int64_t axis, Value positions, Value source) override;
  Value matmul(Value x, Value y, Value bias) override;
  Value grouped_rows(Value x, Value matrices, Value bounds) override;
  Value grouped_sums(Value x, Value y, Value bounds) override;
  Value int4_matmul(Value x, Value panels, Value scales_and_zeros) override;

  Value convolution(const hlo::ConvolutionGeometry& geometry, Value x, Value weight, Value bias) override;
  Value input_gradient(const hlo::ConvolutionGeometry& geometry, Value grad, Value weight,
                       const Dims& input_sizes) override;
  Value weight_gradient(const hlo::ConvolutionGeometry& geometry, Value grad, Value x) override;

  Values attention(const hlo::AttentionOperands& operands) override;
  Values attention_gradient(const hlo::AttentionOperands& operands, Value grad, Value result,
                            Value logsumexp) override;

  Values layer_norm(Value rows, Value weight, Value bias, double eps) override;
  Values layer_norm_gradient(Value grad, Value rows, Value mean, Value rstd, Value weight) override;
  Values channel_moments(Value x, bool for_each_sample) override;
  Values channel_gradients(Value grad, Value x, Value mean, Value rstd) override;

  Value trsm(Value a, Value b, const hlo::TriangularSystem& system) override;
  Values potrf(Value a) override;
  Values getrf(Value a) override;
  Values geqrf(Value a) override;
  Value orgqr(Value reflectors, Value tau) override;
  Value ormqr(Value reflectors, Value tau, Value x, bool is_adjoint) override;
  Values syevd(Value a, bool is_lower, bool gives_vectors) override;
  Values gesdd(Value a, bool is_full, bool gives_vectors) override;

  bool adam(const hlo::AdamStep& step) override;
  Values collective(const hlo::Collective& collective, const Values& operands) override;

 private:
  bool is_partitioned_;
  KernelCalls kernels_;
  // The highest rank of a value that is reduced, or that a reduced one comes from since the last matmul.
  int64_t highest_reduced_rank_ = 0;
};

}  // namespace lazuli::cpu
