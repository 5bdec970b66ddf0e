// Factorizations and solves on ATen's LAPACK. The threads share out the matrices of a stack.
#include <ATen/core/Tensor.h>
#include <ATen/ops/_linalg_eigh_cpu_dispatch.h>
#include <ATen/ops/_linalg_svd_cpu_dispatch.h>
#include <ATen/ops/geqrf_cpu_dispatch.h>
#include <ATen/ops/linalg_cholesky_ex_cpu_dispatch.h>
#include <ATen/ops/linalg_householder_product_cpu_dispatch.h>
#include <ATen/ops/linalg_lu_factor_ex_cpu_dispatch.h>
#include <ATen/ops/linalg_solve_triangular_cpu_dispatch.h>
#include <ATen/ops/ormqr_cpu_dispatch.h>

#include <algorithm>
#include <limits>

#include "backends/cpu/kernels/routines.h"
#include "backends/cpu/kernels/tensors.h"

namespace lazuli::cpu {
namespace {

using Tensors = std::vector<at::Tensor>;

Tensors parts_of(const std::vector<Array>& stacks, int64_t first, int64_t end) {
  Tensors parts;
  for (const Array& stack : stacks) parts.push_back(as_tensor(stack).slice(0, first, end));
  return parts;
}

// `routine` gets parts of the operands and results, and gives what belongs in the latter.
void on_parts(const Call& call, const std::function<Tensors(const Tensors& in, Tensors& out)>& routine) {
  const hlo::Dims& dims = call.operands[0].type.dims;
  call.pool.run_ranges(dims[0], dims[1] * dims[2] * dims[2], [&](int64_t first, int64_t end) {
    Tensors out = parts_of(call.results, first, end);
    const Tensors found = routine(parts_of(call.operands, first, end), out);
    for (size_t i = 0; i < out.size(); ++i) out[i].copy_(found[i]);
  });
}

// An error would lose all of the program's results. The lowering takes NaN to mean that it has not converged.
Tensors or_nan(const Tensors& out, const std::function<Tensors()>& iterate) {
  try {
    return iterate();
  } catch (const c10::LinAlgError&) {
    for (const at::Tensor& result : out) result.fill_(std::numeric_limits<double>::quiet_NaN());
    return out;
  }
}

}  // namespace

void trsm(const Call& call) {
  on_parts(call, [&](const Tensors& in, Tensors& out) {
    return Tensors{at::cpu::linalg_solve_triangular_out(out[0], call.numbers[3] != 0 ? in[0].mT() : in[0],
                                                        in[1], /*upper=*/call.numbers[0] == 0,
                                                        /*left=*/call.numbers[2] != 0,
                                                        /*unitriangular=*/call.numbers[1] != 0)};
  });
}

// LAPACK reads by columns, so to it this is the upper factor of the transpose.
void potrf(const Call& call) {
  on_parts(call, [](const Tensors& in, Tensors& out) {
    at::Tensor factor = out[0].mT();
    at::cpu::linalg_cholesky_ex_out(factor, out[1], in[0].mT(), /*upper=*/true);
    return out;
  });
}

void getrf(const Call& call) {
  on_parts(call, [](const Tensors& in, Tensors& /*out*/) {
    const auto [factors, pivots, info] = at::cpu::linalg_lu_factor_ex(in[0]);
    return Tensors{factors, pivots};
  });
}

void geqrf(const Call& call) {
  on_parts(call, [](const Tensors& in, Tensors& /*out*/) {
    const auto [factors, tau] = at::cpu::geqrf(in[0]);
    return Tensors{factors, tau};
  });
}

void orgqr(const Call& call) {
  on_parts(call, [](const Tensors& in, Tensors& /*out*/) {
    return Tensors{at::cpu::linalg_householder_product(in[0], in[1])};
  });
}

void ormqr(const Call& call) {
  on_parts(call, [&](const Tensors& in, Tensors& /*out*/) {
    return Tensors{at::cpu::ormqr(in[0], in[1], in[2], /*left=*/true, /*transpose=*/call.numbers[0] != 0)};
  });
}

void syevd(const Call& call) {
  on_parts(call, [&](const Tensors& in, Tensors& out) {
    return or_nan(out, [&] {
      const auto [values, vectors] =
          at::cpu::_linalg_eigh(in[0], call.numbers[0] != 0 ? "L" : "U", call.numbers[1] != 0);
      return Tensors{values, vectors};
    });
  });
}

void gesdd(const Call& call) {
  on_parts(call, [&](const Tensors& in, Tensors& out) {
    return or_nan(out, [&] {
      const auto [left, values, right] =
          at::cpu::_linalg_svd(in[0], call.numbers[0] != 0, call.numbers[1] != 0);
      return Tensors{values, left, right};
    });
  });
}

}  // namespace lazuli::cpu
