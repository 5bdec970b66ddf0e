// PyTorch holds the tolerances of `pinv` and `matrix_rank` in float64 tensors, which a TPU lacks. Here both
// are given to it in the matrix's own precision.
#include <ATen/core/Tensor.h>
#include <ATen/ops/linalg_matrix_rank_native.h>
#include <ATen/ops/linalg_pinv.h>
#include <ATen/ops/linalg_pinv_native.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include <limits>

namespace lazuli::aten {
namespace {

using at::Tensor;
using Tolerance = std::optional<Tensor>;
using WithTolerances = Tensor (*)(const Tensor& a, const Tolerance& absolute, const Tolerance& relative,
                                  bool hermitian);

bool is_wide(const Tensor& a) { return c10::toRealValueType(a.scalar_type()) == c10::kDouble; }

Tensor as_tolerance(double number, const Tensor& a) {
  return at::scalar_tensor(number, a.options().dtype(is_wide(a) ? c10::kDouble : c10::kFloat));
}

// The relative one defaults to the rounding error, unless there is an absolute one.
template <WithTolerances kFunction>
Tensor with_defaults(const Tensor& a, const Tolerance& absolute, const Tolerance& relative, bool hermitian) {
  if (a.dim() < 2 || (absolute && absolute->is_complex())) return kFunction(a, absolute, relative, hermitian);
  const Tensor zero = as_tolerance(0, a), given = absolute.value_or(zero);
  const double epsilon =
      is_wide(a) ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  const Tensor rounding = as_tolerance(epsilon, a).mul(a.sym_size(-1).max(a.sym_size(-2)));
  return kFunction(a, given, relative ? *relative : at::where(given.gt(0), zero, rounding), hermitian);
}

template <WithTolerances kFunction>
Tensor with_numbers(const Tensor& a, std::optional<double> absolute, std::optional<double> relative,
                    bool hermitian) {
  const auto held = [&](std::optional<double> number) {
    return number ? as_tolerance(*number, a) : Tolerance();
  };
  return kFunction(a, held(absolute), held(relative), hermitian);
}

constexpr WithTolerances kRank = with_defaults<at::native::linalg_matrix_rank>;

// These two are the spellings from before there were two tolerances.
Tensor pinv_with_rcond(const Tensor& a, double rcond, bool hermitian) {
  return with_numbers<at::linalg_pinv>(a, 0.0, rcond, hermitian);
}

Tensor rank_with_tol(const Tensor& a, double tol, bool hermitian) {
  return with_numbers<kRank>(a, tol, 0.0, hermitian);
}

void register_composites(torch::Library& library) {
  library.impl("linalg_pinv", pinv_with_rcond);
  library.impl("linalg_pinv.atol_rtol_float", with_numbers<at::linalg_pinv>);
  library.impl("linalg_matrix_rank", rank_with_tol);
  library.impl("linalg_matrix_rank.atol_rtol_float", with_numbers<kRank>);
  library.impl("linalg_matrix_rank.atol_rtol_tensor", kRank);
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) { register_composites(library); }

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  register_composites(library);
  // It has a gradient formula of its own.
  library.impl("linalg_pinv.atol_rtol_tensor", with_defaults<at::native::linalg_pinv>);
}

}  // namespace
}  // namespace lazuli::aten
