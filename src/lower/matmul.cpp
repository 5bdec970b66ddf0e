// Matmuls of matrices and vectors.
#include "lower/matmul.h"

#include "hlo/partitioning.h"
#include "hlo/rewrites.h"
#include "hlo/sketching.h"
#include "hlo/target.h"
#include "lower/lowering.h"
#include "lower/partitioned_matmul.h"

namespace lazuli::lower {
namespace {

// As one node, so that the back end is offered the padded matmul.
Value sketch_matmul(Value x, Value y, Value bias) {
  const int64_t rank = x.rank(), summed = rank - 1, inner = rank - 2;
  const auto redo = [=](Padded& padded) {
    const Value left = padded.filled(0, {summed}, 0);
    return Values{multiply(left, padded.filled(1, {inner}, 0), rank, rank, padded.operands[2])};
  };
  return sketched({x, y, bias}, {.operands = {range(0, rank), join(range(0, inner), {summed, rank}), {rank}},
                                 .results = {join(range(0, summed), {rank})},
                                 .contracts = true,
                                 .redo = redo})[0];
}

}  // namespace

Value multiply(Value x, Value y, int64_t x_rank, int64_t y_rank, Value bias) {
  require(x.rank() == x_rank && y.rank() == y_rank,
          "expected a {}D and a {}D tensor, but got the shapes {} and {}", x_rank, y_rank, x.dims(),
          y.dims());
  const Dims batch = range(0, x_rank - 2);
  const int64_t inner = std::ssize(batch);
  require(x.size(-1) == y.size(inner), "mat1 and mat2 shapes cannot be multiplied ({} and {})",
          fmt::join(x.dims(), "x"), fmt::join(y.dims(), "x"));
  if (is_sketching() && x_rank == y_rank && x_rank >= 2) return sketch_matmul(x, y, bias);
  if (const Value own = rewrites().matmul(x, y, bias); own.defined()) return own;
  if (restricts_splits()) return partitioned_matmul(only_number(x), y, bias);
  if (!bias.defined()) return dot_general(only_number(x), y, {{x_rank - 1}, batch}, {{inner}, batch});
  const Value result = multiply(widen(x), widen(y), x_rank, y_rank);
  return convert(result + broadcast_to(widen(bias), result.dims()), x.dtype());
}

Value multiply_to_float32(Value x, Value y) {
  const auto is_usual = [](Value each) {
    return each.dtype() == DType::kFloat8E4M3FN || each.dtype() == DType::kFloat8E5M2;
  };
  const bool stay = target().has.float8_matmuls && is_usual(x) && is_usual(y);
  const auto operand = [&](Value each) {
    const bool has_16_bits = is_float8(each.dtype()) && !stay && target().has.narrow_matmuls;
    return convert(has_16_bits ? convert(each, DType::kBFloat16) : each, DType::kFloat32);
  };
  return multiply(operand(x), operand(y), x.rank(), x.rank());
}

namespace {

template <int64_t kXRank, int64_t kYRank>
Value matmul(Value x, Value y) {
  return multiply(x, y, kXRank, kYRank);
}
LOWER_AS("dot", matmul<1, 1>, Strides::kContiguous, Matmuls::kSome);
LOWER_AS(
    "vdot", [](Value x, Value y) { return multiply(conj(x), y, 1, 1); }, Strides::kContiguous,
    Matmuls::kSome);
LOWER_AS("mv", matmul<2, 1>, Strides::kContiguous, Matmuls::kSome);
LOWER_AS("mm", matmul<2, 2>, Strides::kContiguous, Matmuls::kSome);
LOWER_AS("bmm", matmul<3, 3>, Strides::kContiguous, Matmuls::kSome);

// With beta = 0 the addend is not read, so its NaNs do not spread.
template <int64_t kXRank, int64_t kYRank>
Value added_matmul(Value addend, Value x, Value y, Special<0.0, 1.0> beta, Special<1.0> alpha) {
  require(addend.dtype() == x.dtype() && x.dtype() == y.dtype(),
          "expected all operands to have the same dtype, but got {}, {} and {}", addend.dtype(), x.dtype(),
          y.dtype());
  if (kYRank > 1 && beta.is(1) && alpha.is(1) && y.rank() == kYRank && addend.dims() == Dims{y.size(-1)})
    return multiply(x, y, kXRank, kYRank, addend);
  const Value result = multiply(widen(x), widen(y), kXRank, kYRank) * alpha;
  addend = broadcast_to(widen(addend), result.dims());
  return convert(beta.is(0) ? result : result + addend * beta, x.dtype());
}
LOWER_AS("addmv", added_matmul<2, 1>, Strides::kContiguous, Matmuls::kSome);
LOWER_AS("addmm", added_matmul<2, 2>, Strides::kContiguous, Matmuls::kSome);
LOWER_AS("baddbmm", added_matmul<3, 3>, Strides::kContiguous, Matmuls::kSome);

}  // namespace
}  // namespace lazuli::lower
