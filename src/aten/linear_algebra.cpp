// PyTorch composes each of these from its `_ex` form and a check that reads `info` on the host, which would
// end the program. Here the `_ex` form does the checking, as a fault.
#include <ATen/core/Tensor.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_inv_ex.h>
#include <ATen/ops/linalg_lu_factor_ex.h>
#include <ATen/ops/linalg_solve_ex.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

namespace lazuli::aten {
namespace {

using at::Tensor;

constexpr bool kChecks = true;

Tensor new_info(const Tensor& a) { return a.new_empty({0}, c10::kInt); }

Tensor cholesky(const Tensor& a, bool upper) {
  return std::get<0>(at::linalg_cholesky_ex(a, upper, kChecks));
}

Tensor& cholesky_out(const Tensor& a, bool upper, Tensor& out) {
  Tensor info = new_info(a);
  return std::get<0>(at::linalg_cholesky_ex_out(out, info, a, upper, kChecks));
}

Tensor inv(const Tensor& a) { return std::get<0>(at::linalg_inv_ex(a, kChecks)); }

Tensor& inv_out(const Tensor& a, Tensor& out) {
  Tensor info = new_info(a);
  return std::get<0>(at::linalg_inv_ex_out(out, info, a, kChecks));
}

Tensor solve(const Tensor& a, const Tensor& b, bool left) {
  return std::get<0>(at::linalg_solve_ex(a, b, left, kChecks));
}

Tensor& solve_out(const Tensor& a, const Tensor& b, bool left, Tensor& out) {
  Tensor info = new_info(a);
  return std::get<0>(at::linalg_solve_ex_out(out, info, a, b, left, kChecks));
}

std::tuple<Tensor, Tensor> lu_factor(const Tensor& a, bool pivot) {
  const auto [factors, pivots, info] = at::linalg_lu_factor_ex(a, pivot, kChecks);
  return {factors, pivots};
}

std::tuple<Tensor&, Tensor&> lu_factor_out(const Tensor& a, bool pivot, Tensor& factors, Tensor& pivots) {
  Tensor info = new_info(a);
  at::linalg_lu_factor_ex_out(factors, pivots, info, a, pivot, kChecks);
  return {factors, pivots};
}

Tensor tensorinv(const Tensor& x, int64_t split) {
  TORCH_CHECK(0 < split && split <= x.dim(), "Expected a strictly positive integer for 'ind' of at most ",
              x.dim(), ", but got ", split);
  const c10::SymIntArrayRef before = x.sym_sizes().slice(0, split), after = x.sym_sizes().slice(split);
  const c10::SymInt size = c10::multiply_integers(after);
  TORCH_CHECK(c10::multiply_integers(before) == size,
              "Expected self to satisfy the requirement prod(self.shape[ind:]) == prod(self.shape[:ind]), "
              "but got the shape ",
              x.sym_sizes(), " and ind = ", split);
  std::vector<c10::SymInt> sizes = after.vec();
  sizes.insert(sizes.end(), before.begin(), before.end());
  return inv(x.reshape_symint({size, size})).reshape_symint(sizes);
}

void register_kernels(torch::Library& library) {
  library.impl("linalg_cholesky", TORCH_FN(cholesky));
  library.impl("linalg_cholesky.out", TORCH_FN(cholesky_out));
  library.impl("linalg_inv", TORCH_FN(inv));
  library.impl("linalg_inv.out", TORCH_FN(inv_out));
  library.impl("linalg_solve", TORCH_FN(solve));
  library.impl("linalg_solve.out", TORCH_FN(solve_out));
  library.impl("linalg_lu_factor", TORCH_FN(lu_factor));
  library.impl("linalg_lu_factor.out", TORCH_FN(lu_factor_out));
  library.impl("linalg_tensorinv", TORCH_FN(tensorinv));
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) { register_kernels(library); }

// It is reached under `inference_mode`.
TORCH_LIBRARY_IMPL(aten, XLA, library) { register_kernels(library); }

}  // namespace
}  // namespace lazuli::aten
