// The matrix exponential: Taylor's series of the matrix halved until it is small, squared as often.
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "hlo/loop.h"
#include "lower/lowering.h"
#include "lower/matrices.h"

namespace lazuli::lower {
namespace {

// To degree 19, in groups of four terms, which takes seven matmuls.
Value taylor_series(Value x) {
  constexpr int kGroups = 5, kTerms = 4;
  const Value square = matrix_product(x, x), fourth = matrix_product(square, square);
  const std::array<Value, kTerms> powers{identity(x.type()), x, square, matrix_product(square, x)};
  Value sum;
  for (int group = kGroups - 1; group >= 0; --group) {
    sum = sum.defined() ? matrix_product(sum, fourth) : full(0, x.type());
    for (int i = kTerms - 1; i >= 0; --i)
      sum = sum + powers.at(i) * (1 / std::tgamma(group * kTerms + i + 1));
  }
  return sum;
}

Value linalg_matrix_exp(Value a) {
  if (only_inexact(a).numel() == 0 || a.size(-1) == 1) return exp(a);
  const Value stack = as_stack(a), norm = reduce_max(reduce_sum(abs(stack), {1}), {1});
  // Up to this norm, the terms that are left out are below the rounding.
  const double small = norm.dtype() == DType::kFloat64 ? 1.25 : 3;
  const Value is_good = reshape(is_finite(norm), {norm.size(0), 1, 1});
  const Value halvings =
      select(is_good, reshape(maximum(ceil(log(norm / small) * std::numbers::log2e), 0), is_good.dims()), 0);
  const Values found = for_loop(
      reduce_max(convert(halvings, DType::kInt32), {0, 1, 2}),
      {taylor_series(stack * convert(power(0.5, halvings), a.dtype())), convert(halvings, DType::kInt32)},
      [](Value round, const Values& state) {
        return Values{select(round < state[1], matrix_product(state[0], state[0]), state[0]), state[1]};
      });
  return from_stack(select(is_good, found[0], std::numeric_limits<double>::quiet_NaN()), batch_of(a));
}
LOWER(linalg_matrix_exp, Promote::kSame);

}  // namespace
}  // namespace lazuli::lower
