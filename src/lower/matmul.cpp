// Products of matrices and vectors.
#include "hlo/kernel.h"
#include "hlo/splits.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

// Smaller matrices, and single columns, are faster in the loops that XLA makes.
bool suits_matmul_kernel(Value x, Value y) {
  constexpr int64_t kFewestMultiplications = 4096, kShortestSide = 4;
  const bool may_call = has_kernels() || split_axis(x) != kNotSplit || split_axis(y) != kNotSplit;
  return may_call && widened(x.dtype()) == DType::kFloat32 && y.dtype() == x.dtype() && y.rank() >= 2 &&
         x.numel() > 0 && std::min(y.size(-2), y.size(-1)) >= kShortestSide &&
         x.size(-2) * y.size(-2) * y.size(-1) >= kFewestMultiplications;
}

Value with_matmul_kernel(Value x, Value y, Value bias) {
  const DType dtype = product_dtype(x.dtype());
  const Type type{dtype, resized(x.dims(), x.rank() - 1, y.size(-1))};
  const Dims swapped = join(range(0, x.rank() - 2), {x.rank() - 1, x.rank() - 2});
  Values operands{x, y};
  Dims numbers;
  for (Value& operand : operands) {
    const Node& node = operand.node();
    numbers.push_back(node.op == "stablehlo.transpose" && node.axes.back() != x.rank() - 1 ? 1 : 0);
    operand = convert(numbers.back() != 0 ? transpose(operand, swapped) : operand, dtype);
  }
  if (bias.defined()) operands.push_back(convert(bias, dtype));
  return convert(call_kernel(Kernel::kMatmul, operands, {type}, numbers)[0], x.dtype());
}

// Contracts the last axis of x with the first axis of y after the batch. A bias is for each column.
Value multiply(Value x, Value y, int64_t x_rank, int64_t y_rank, Value bias = {}) {
  require(x.rank() == x_rank && y.rank() == y_rank,
          "expected a {}D and a {}D tensor, but got the shapes {} and {}", x_rank, y_rank, x.dims(),
          y.dims());
  const Dims batch = range(0, x_rank - 2);
  const int64_t inner = std::ssize(batch);
  require(x.size(-1) == y.size(inner), "mat1 and mat2 shapes cannot be multiplied ({} and {})",
          fmt::join(x.dims(), "x"), fmt::join(y.dims(), "x"));
  if (suits_matmul_kernel(x, y) && pick(x.dims(), batch) == pick(y.dims(), batch))
    return with_matmul_kernel(x, y, bias);
  if (!bias.defined()) return dot_general(only_number(x), y, {{x_rank - 1}, batch}, {{inner}, batch});
  const Value result = multiply(widen(x), widen(y), x_rank, y_rank);
  return convert(result + broadcast_to(widen(bias), result.dims()), x.dtype());
}

template <int64_t kXRank, int64_t kYRank>
Value product_of(Value x, Value y) {
  return multiply(x, y, kXRank, kYRank);
}
LOWER_AS("dot", product_of<1, 1>, Strides::kContiguous);
LOWER_AS("vdot", [](Value x, Value y) { return multiply(conj(x), y, 1, 1); }, Strides::kContiguous);
LOWER_AS("mv", product_of<2, 1>, Strides::kContiguous);
LOWER_AS("mm", product_of<2, 2>, Strides::kContiguous);
LOWER_AS("bmm", product_of<3, 3>, Strides::kContiguous);

// With beta = 0 the addend is not read, so its NaNs do not spread.
template <int64_t kXRank, int64_t kYRank>
Value added_product_of(Value addend, Value x, Value y, Special<0.0, 1.0> beta, Special<1.0> alpha) {
  require(addend.dtype() == x.dtype() && x.dtype() == y.dtype(),
          "expected all operands to have the same dtype, but got {}, {} and {}", addend.dtype(), x.dtype(),
          y.dtype());
  if (kYRank > 1 && beta.is(1) && alpha.is(1) && y.rank() == kYRank && addend.dims() == Dims{y.size(-1)})
    return multiply(x, y, kXRank, kYRank, addend);
  const Value result = multiply(widen(x), widen(y), kXRank, kYRank) * alpha;
  addend = broadcast_to(widen(addend), result.dims());
  return convert(beta.is(0) ? result : result + addend * beta, x.dtype());
}
LOWER_AS("addmv", added_product_of<2, 1>, Strides::kContiguous);
LOWER_AS("addmm", added_product_of<2, 2>, Strides::kContiguous);
LOWER_AS("baddbmm", added_product_of<3, 3>, Strides::kContiguous);

}  // namespace
}  // namespace lazuli::lower
