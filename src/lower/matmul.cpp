// Products of matrices and vectors.
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

// Contracts the last axis of x with the first axis of y after the batch.
Value multiply(Value x, Value y, int64_t x_rank, int64_t y_rank) {
  require(x.rank() == x_rank && y.rank() == y_rank,
          "expected a {}D and a {}D tensor, but got the shapes {} and {}", x_rank, y_rank, x.dims(),
          y.dims());
  const Dims batch = range(0, x_rank - 2);
  const int64_t inner = std::ssize(batch);
  require(x.size(-1) == y.size(inner), "mat1 and mat2 shapes cannot be multiplied ({} and {})",
          fmt::join(x.dims(), "x"), fmt::join(y.dims(), "x"));
  return dot_general(only_number(x), y, {{x_rank - 1}, batch}, {{inner}, batch});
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
  const Value result = multiply(x, y, kXRank, kYRank) * alpha;
  addend = broadcast_to(addend, result.dims());
  return beta.is(0) ? result : result + addend * beta;
}
LOWER_AS("addmv", added_product_of<2, 1>, Promote::kSame, Strides::kContiguous);
LOWER_AS("addmm", added_product_of<2, 2>, Promote::kSame, Strides::kContiguous);
LOWER_AS("baddbmm", added_product_of<3, 3>, Promote::kSame, Strides::kContiguous);

}  // namespace
}  // namespace lazuli::lower
