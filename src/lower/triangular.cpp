// Triangular systems, and Cholesky's factorization, which makes two of them from a positive definite one.
#include "hlo/loop.h"
#include "lower/lowering.h"
#include "lower/matrices.h"

namespace lazuli::lower {
namespace {

void check_same_dtype(Value a, Value b) {
  require(only_matrices(a).dtype() == b.dtype(), "Expected b and A to have the same dtype, but got {} and {}",
          b.dtype(), a.dtype());
}

Value linalg_solve_triangular(Value a, Value b, bool upper, bool left, bool is_unit) {
  return solve_triangular(only_matrices(a), convert(b, a.dtype()), {!upper, is_unit, left});
}
LOWER(linalg_solve_triangular);

Values triangular_solve(Value b, Value a, bool upper, bool transposes, bool is_unit) {
  check_same_dtype(a, b);
  const Value x = solve_triangular(transposes ? transposed(a) : a, b, {upper == transposes, is_unit});
  return {x, with_batch(a, batch_of(x))};
}
LOWER(triangular_solve);

// `panel` has the columns from `first` on, less what the earlier ones account for.
Value factor_panel(Value panel, Value first) {
  return for_loop(panel.size(2), {panel, first}, [](Value j, const Values& state) {
    const Value rest = state[0], top = state[1], at = top + j;
    const Value rows = row_numbers(rest), columns = column_numbers(rest), given = columns_at(rest, j, 1);
    const Value root = convert(sqrt(real(rows_at(given, at, 1))), rest.dtype());
    const Value column = select(rows > at, given / root, select(rows == at, root, 0));
    const Value reduced = rest - column * adjoint(rows_at(column, top, rest.size(2)));
    return Values{select(columns > j, reduced, select(columns == j, column, rest)), top};
  })[0];
}

// StableHLO's own `cholesky` does not say where it failed. This one has NaN from there on.
Values cholesky_of_stack(Value a) {
  if (Values own = rewrites().potrf(a); !own.empty()) return own;
  const int64_t size = a.size(1);
  const Panels panels(size);
  const Value padded = with_size(a, panels.padded(), panels.padded());
  const auto next_panel = [&](Value round, const Values& state) {
    const Value done = state[0], first = round * panels.width;
    Value panel = columns_at(state[1], first, panels.width);
    if (panels.count > 1) panel = panel - matrix_product(done, adjoint(rows_at(done, first, panels.width)));
    return Values{dynamic_update_slice(done, factor_panel(panel, first), {0, 0, first}), state[1]};
  };
  const Value factor =
      with_size(for_loop(panels.count, {full(0, padded.type()), padded}, next_panel)[0], size, size);
  return {factor, first_failure(~(real(diagonal_of(factor)) > 0))};
}

Values linalg_cholesky_ex(Value a, bool upper, bool checks) {
  const Dims batch = batch_of(only_matrices(a));
  if (a.numel() == 0) return {a, full(0, {DType::kInt32, batch})};
  const Values found = cholesky_of_stack(as_stack(upper ? transposed(a) : a));
  if (checks) {
    fault_if(found[1] != 0, ErrorKind::kLinAlg,
             "The factorization could not be completed because the input is not positive-definite");
  }
  return {from_stack(upper ? transposed(found[0]) : found[0], batch), from_stack(found[1], batch)};
}
LOWER(linalg_cholesky_ex);

Value cholesky_solve(Value b, Value factor, bool upper) {
  check_same_dtype(factor, b);
  require(factor.size(-1) == factor.size(-2) && factor.size(-1) == b.size(-2),
          "a factor of shape {} does not suit a right-hand side of shape {}", factor.dims(), b.dims());
  const Value lower = upper ? adjoint(factor) : factor;
  return solve_triangular(adjoint(lower), solve_triangular(lower, b, {.is_lower = true}),
                          {.is_lower = false});
}
LOWER_AS("_cholesky_solve_helper", cholesky_solve);

Value cholesky_inverse(Value factor, bool upper) {
  if (only_matrices(factor).numel() == 0) return factor;
  fault_if(diagonal_of(factor) == 0, ErrorKind::kLinAlg,
           "A diagonal element is zero, the inversion could not be completed because the input matrix is "
           "singular");
  const Value inverse =
      solve_triangular(as_stack(upper ? adjoint(factor) : factor), as_stack(identity(factor.type())), {true});
  return from_stack(matrix_product(adjoint(inverse), inverse), batch_of(factor));
}
LOWER(cholesky_inverse);

}  // namespace
}  // namespace lazuli::lower
