// Matmuls on our kernel.
#include <algorithm>

#include "backends/cpu/rewrites/few_rows.h"
#include "backends/cpu/rewrites/origins.h"
#include "backends/cpu/rewrites/rewrites.h"
#include "hlo/elementwise.h"
#include "hlo/shape.h"

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

// Smaller matrices, and single columns, are faster in the loops that XLA makes.
bool suits_matmul_kernel(Value x, Value y) {
  constexpr int64_t kFewestMultiplications = 4096, kShortestSide = 4;
  const Dims batch = range(0, x.rank() - 2);
  return widened(x.dtype()) == DType::kFloat32 && y.dtype() == x.dtype() && y.rank() >= 2 && x.numel() > 0 &&
         std::min(y.size(-2), y.size(-1)) >= kShortestSide &&
         x.size(-2) * y.size(-2) * y.size(-1) >= kFewestMultiplications &&
         pick(x.dims(), batch) == pick(y.dims(), batch);
}

// The matrix that y is a batch of, if it is. PyTorch repeats a layer's weights so for an x that is a slice.
Value shared_matrix(Value x, Value y) {
  const Node& node = y.node();
  if (x.rank() != 3 || y.rank() != 3 || x.size(0) != y.size(0)) return {};
  const Dims dims{y.size(1), y.size(2)};
  if (y.size(0) == 1) return reshape(y, dims);
  const auto repeated = node.op == "stablehlo.broadcast_in_dim" ? repetition_in(y) : std::nullopt;
  return repeated && repeated->outer == 1 && repeated->count == y.size(0) ? reshape(repeated->source, dims)
                                                                          : Value();
}

// The operands, and for each whether that has its last two axes swapped.
std::pair<Values, Dims> as_they_lie(Values operands, DType dtype) {
  Dims numbers;
  for (Value& operand : operands) {
    const int64_t last = operand.rank() - 1;
    numbers.push_back(operand.node().op == "stablehlo.transpose" && operand.node().axes.back() != last ? 1
                                                                                                       : 0);
    operand = convert(numbers.back() != 0 ? move_axis(operand, last, last - 1) : operand, dtype);
  }
  return {operands, numbers};
}

Value in_groups(KernelCalls& kernels, Kernel kernel, Value x, Value y, Value bounds, const Dims& dims) {
  if (!kernels.are_on() || is_off(Family::kGroupedMatmul) || x.dtype() != DType::kFloat32 ||
      y.dtype() != x.dtype())
    return {};
  auto [operands, numbers] = as_they_lie({x, y}, x.dtype());
  operands.push_back(bounds);
  return kernels.call(kernel, operands, {{x.dtype(), dims}}, numbers)[0];
}

}  // namespace

Value Rewrites::grouped_rows(Value x, Value matrices, Value bounds) {
  return in_groups(kernels_, Kernel::kGroupedRows, x, matrices, bounds, {x.size(0), matrices.size(2)});
}

Value Rewrites::grouped_sums(Value x, Value y, Value bounds) {
  return in_groups(kernels_, Kernel::kGroupedSums, x, y, bounds, {bounds.size(0) - 1, x.size(0), y.size(1)});
}

Value Rewrites::matmul(Value x, Value y, Value bias) {
  if (const Value shared = kernels_.are_on() ? shared_matrix(x, y) : Value(); shared.defined()) {
    const Value rows = matmul(reshape(x, {x.size(0) * x.size(1), x.size(2)}), shared, bias);
    if (rows.defined()) return reshape(rows, {x.size(0), x.size(1), y.size(2)});
  }
  const bool may_call =
      kernels_.are_on() || kernels_.split_axis(x) != kNotSplit || kernels_.split_axis(y) != kNotSplit;
  if (const Value streamed = matmul_of_few_rows(kernels_, x, y, bias); streamed.defined()) return streamed;
  if (!may_call || is_off(Family::kMatmul) || !suits_matmul_kernel(x, y)) return {};
  // A call of ATen's bfloat16 kernel takes as long as so many multiplications in float32.
  constexpr int64_t kFewestInBFloat16 = int64_t{1} << 23;
  const DType native = kernels_.matmul_dtype(x.dtype());
  const DType dtype = x.size(-2) * y.size(-2) * y.size(-1) >= kFewestInBFloat16 ? native : widened(native);
  Type type{dtype, x.dims()};
  type.dims.back() = y.size(-1);
  auto [operands, numbers] = as_they_lie({x, y}, dtype);
  if (bias.defined()) operands.push_back(convert(bias, dtype));
  return convert(kernels_.call(Kernel::kMatmul, operands, {type}, numbers)[0], x.dtype());
}

}  // namespace lazuli::cpu
