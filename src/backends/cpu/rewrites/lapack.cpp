// Factorizations and solves on LAPACK, at every size: a replay then also picks the same signs for its
// vectors.
#include <algorithm>

#include "backends/cpu/rewrites/rewrites.h"
#include "hlo/shape.h"

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

int64_t shorter_side(Value a) { return std::min(a.size(1), a.size(2)); }

// One element for each on the diagonals.
Type diagonals_of(Value a, DType dtype) { return {dtype, {a.size(0), shorter_side(a)}}; }

}  // namespace

Value Rewrites::trsm(Value a, Value b, const TriangularSystem& system) {
  if (!kernels_.are_on()) return {};
  const Dims swapped{0, 2, 1};
  const bool is_swapped = a.node().op == "stablehlo.transpose" && a.node().axes == swapped;
  return kernels_.call(Kernel::kTrsm, {is_swapped ? transpose(a, swapped) : a, b}, {b.type()},
                       {system.is_lower, system.has_unit_diagonal, system.is_on_left, is_swapped})[0];
}

Values Rewrites::potrf(Value a) {
  if (!kernels_.are_on()) return {};
  return kernels_.call(Kernel::kPotrf, {a}, {a.type(), {DType::kInt32, {a.size(0)}}});
}

Values Rewrites::getrf(Value a) {
  if (!kernels_.are_on()) return {};
  return kernels_.call(Kernel::kGetrf, {a}, {a.type(), diagonals_of(a, DType::kInt32)});
}

Values Rewrites::geqrf(Value a) {
  if (!kernels_.are_on()) return {};
  return kernels_.call(Kernel::kGeqrf, {a}, {a.type(), diagonals_of(a, a.dtype())});
}

Value Rewrites::orgqr(Value reflectors, Value tau) {
  if (!kernels_.are_on()) return {};
  return kernels_.call(Kernel::kOrgqr, {reflectors, tau}, {reflectors.type()})[0];
}

Value Rewrites::ormqr(Value reflectors, Value tau, Value x, bool is_adjoint) {
  if (!kernels_.are_on()) return {};
  return kernels_.call(Kernel::kOrmqr, {reflectors, tau, x}, {x.type()}, {is_adjoint})[0];
}

Values Rewrites::syevd(Value a, bool is_lower, bool gives_vectors) {
  if (!kernels_.are_on()) return {};
  std::vector results{diagonals_of(a, real_dtype(a.dtype()))};
  if (gives_vectors) results.push_back(a.type());
  return kernels_.call(Kernel::kSyevd, {a}, results, {is_lower, gives_vectors});
}

Values Rewrites::gesdd(Value a, bool is_full, bool gives_vectors) {
  if (!kernels_.are_on()) return {};
  std::vector results{diagonals_of(a, real_dtype(a.dtype()))};
  if (gives_vectors) {
    results.push_back({a.dtype(), {a.size(0), a.size(1), is_full ? a.size(1) : shorter_side(a)}});
    results.push_back({a.dtype(), {a.size(0), is_full ? a.size(2) : shorter_side(a), a.size(2)}});
  }
  return kernels_.call(Kernel::kGesdd, {a}, results, {is_full, gives_vectors});
}

}  // namespace lazuli::cpu
