// Gaussian elimination, and the solves and inverses that it gives. Pivots are LAPACK's: row i was exchanged
// with row pivots[i], counted from 1.
#include <algorithm>

#include "hlo/loop.h"
#include "lower/lowering.h"
#include "lower/matrices.h"
#include "lower/ordering.h"

namespace lazuli::lower {
namespace {

// Of each column of a stack, the first of the largest elements from row `at` on. LAPACK measures them so.
Value pivot_row(Value column, Value at) {
  const Value size = is_complex(column.dtype()) ? abs(real(column)) + abs(imag(column)) : abs(column);
  const Value rows = iota({DType::kInt32, column.dims()}, 1);
  return reduce({select((rows < at) | is_nan(size), -1, size), select(rows < at, at, rows)},
                {-1, highest(DType::kInt32)}, {1}, keep_extreme(Extreme::kMax))[1];
}

// `other` is [count, 1].
Value exchange_rows(Value x, Value at, Value other) {
  const Value rows = row_numbers(x);
  return select(rows == at, take_rows(x, other), select(rows == unsqueeze(other, 2), rows_at(x, at, 1), x));
}

struct Eliminated {
  Value panel;
  Value order;  // Where each row came from.
  Value pivots;
};

// Eliminates below the first `steps` columns of a panel, whose diagonal starts in row `first`.
Eliminated eliminate(Value panel, Value first, Value steps, Value pivots, bool exchanges) {
  const auto step = [&](Value j, const Values& state) {
    const Value top = state[3], at = top + j;
    Value rest = state[0], order = state[1], chosen = state[2];
    if (exchanges) {
      const Value other = pivot_row(columns_at(rest, j, 1), at);
      rest = exchange_rows(rest, at, other);
      order = exchange_rows(order, at, other);
      chosen = select(column_numbers(chosen) == at, other + 1, chosen);
    }
    const Value row = rows_at(rest, at, 1), pivot = columns_at(row, j, 1), columns = column_numbers(rest);
    const Value factors = columns_at(rest, j, 1) / select(pivot == 0, 1, pivot);
    const Value changed = select(columns == j, factors, rest - factors * row);
    return Values{select((row_numbers(rest) > at) & (columns >= j), changed, rest), order, chosen, top};
  };
  const Dims rows{panel.size(0), panel.size(1)};
  const Values found =
      for_loop(steps, {panel, iota({DType::kInt32, join(rows, {1})}, 1), pivots, first}, step);
  return {found[0], reshape(found[1], rows), found[2]};
}

// Brings the columns after an eliminated panel up to date.
Value update_rest(Value a, Value panel, Value first) {
  const int64_t width = panel.size(2);
  const Value is_after = column_numbers(a) >= first + width, rows = rows_at(a, first, width);
  const Value upper =
      solve_triangular(rows_at(panel, first, width), rows, {.is_lower = true, .has_unit_diagonal = true});
  a = select(is_after & (row_numbers(a) >= first + width), a - matrix_product(panel, upper), a);
  return dynamic_update_slice(a, select(is_after, upper, rows), {0, first, 0});
}

// Gives the factors and the pivots.
Values lu_of_stack(Value a, bool exchanges) {
  const int64_t steps = shorter_side(a);
  const Value unchanged = iota({DType::kInt32, {a.size(0), steps}}, 1) + 1;
  if (a.numel() == 0) return {a, unchanged};
  if (Values own = exchanges ? rewrites().getrf(a) : Values(); !own.empty()) return own;
  if (Panels(a.size(2)).count == 1) {
    const Eliminated all = eliminate(a, constant(int64_t{0}, DType::kInt32), steps, unchanged, exchanges);
    return {all.panel, all.pivots};
  }
  const Panels panels(steps);
  const auto next_panel = [&](Value round, const Values& state) {
    const Value first = round * panels.width;
    const auto [panel, order, pivots] = eliminate(columns_at(state[0], first, panels.width), first,
                                                  minimum(steps - first, panels.width), state[1], exchanges);
    return Values{
        update_rest(dynamic_update_slice(take_rows(state[0], order), panel, {0, 0, first}), panel, first),
        pivots};
  };
  const Value padded =
      with_size(a, std::max(a.size(1), panels.padded()), std::max(a.size(2), panels.padded()));
  const Values found = for_loop(panels.count, {padded, unchanged}, next_panel);
  return {with_size(found[0], a.size(1), a.size(2)), found[1]};
}

// Gives the factors, the pivots and `info`.
Values factor(Value a, bool exchanges = true) {
  const Dims batch = batch_of(only_matrices(a));
  const Values found = lu_of_stack(as_stack(a), exchanges);
  return {from_stack(found[0], batch), from_stack(found[1], batch),
          from_stack(first_failure(diagonal_of(found[0]) == 0), batch)};
}

// Of a stack of pivots: for `take_rows` to make their exchanges, or to undo them.
Value order_of(Value pivots, int64_t rows, bool undoes) {
  const Value same = iota({DType::kInt32, {pivots.size(0), rows}}, 1);
  if (pivots.numel() == 0) return same;
  return for_loop(pivots.size(1), {same, pivots}, [&](Value round, const Values& state) {
    const Value at = undoes ? round : pivots.size(1) - 1 - round;
    const Value other = dynamic_slice(state[1], {0, at}, {pivots.size(0), 1}) - 1;
    return Values{select(state[0] == at, other, select(state[0] == other, at, state[0])), state[1]};
  })[0];
}

Value permuted(Value x, Value pivots, bool undoes) {
  const Dims own = pick(pivots.dims(), range(0, pivots.rank() - 1)),
             batch = broadcast_shapes(own, batch_of(x));
  const Value order = from_stack(order_of(as_stack(pivots, 1), x.size(-2), undoes), own);
  return from_stack(take_rows(as_stack(with_batch(x, batch)), as_stack(with_batch(order, batch, 1), 1)),
                    batch);
}

Value solve(Value factors, Value pivots, Value b, bool left, bool is_adjoint) {
  if (!left) return adjoint(solve(factors, pivots, adjoint(b), true, !is_adjoint));
  const auto lower_then_upper = [&](Value triangles, Value x) {
    x = solve_triangular(triangles, x, {.is_lower = true, .has_unit_diagonal = !is_adjoint});
    return solve_triangular(triangles, x, {.is_lower = false, .has_unit_diagonal = is_adjoint});
  };
  return is_adjoint ? permuted(lower_then_upper(adjoint(factors), b), pivots, /*undoes=*/true)
                    : lower_then_upper(factors, permuted(b, pivots, /*undoes=*/false));
}

Value checked_pivots(Value pivots, Value factors) {
  const Dims expected = join(batch_of(only_matrices(factors)), {shorter_side(factors)});
  require(pivots.type() == Type{DType::kInt32, expected}, "expected int32 pivots of shape {}, but got {} {}",
          expected, pivots.dtype(), pivots.dims());
  fault_if(
      (pivots < 1) | (pivots > factors.size(-2)), ErrorKind::kRuntime,
      "pivots must be between 1 and LU.size(-2) inclusive. Did you properly pass the result of lu_factor?");
  return pivots;
}

// Gives P, L and U. What is not wanted is empty.
Values unpack(Value factors, Value pivots, bool gives_triangles, bool gives_permutation) {
  const int64_t rows = factors.size(-2), inner = shorter_side(factors);
  Values parts(3, full(0, {factors.dtype(), {0}}));
  if (gives_permutation) {
    const Value order = unsqueeze(order_of(as_stack(pivots, 1), rows, /*undoes=*/false), 1);
    parts[0] =
        from_stack(convert(iota({DType::kInt32, {rows, 1}}, 0) == order, factors.dtype()), batch_of(factors));
  }
  if (gives_triangles) {
    parts[1] = unit_lower_triangle(with_size(factors, rows, inner));
    parts[2] = upper_triangle(with_size(factors, inner, factors.size(-1)));
  }
  return parts;
}

Values linalg_lu_factor_ex(Value a, bool exchanges, bool checks) {
  Values found = factor(a, exchanges);
  if (checks) {
    fault_if(found[2] != 0, ErrorKind::kRuntime,
             "U has a zero on its diagonal, and using it on lu_solve would result in a division by zero");
  }
  return found;
}
LOWER(linalg_lu_factor_ex);

Values linalg_lu(Value a, bool exchanges) {
  const Values found = factor(a, exchanges);
  return unpack(found[0], found[1], true, exchanges);
}
LOWER(linalg_lu);

Values lu_unpack(Value factors, Value pivots, bool gives_triangles, bool gives_permutation) {
  return unpack(factors, gives_permutation ? checked_pivots(pivots, factors) : pivots, gives_triangles,
                gives_permutation);
}
LOWER(lu_unpack);

Value linalg_lu_solve(Value factors, Value pivots, Value b, bool left, bool is_adjoint) {
  return solve(factors, checked_pivots(pivots, factors), b, left, is_adjoint);
}
LOWER(linalg_lu_solve);

Values linalg_solve_ex(Value a, Value b, bool left, bool checks) {
  const Values found = factor(a);
  if (checks)
    fault_if(found[2] != 0, ErrorKind::kLinAlg, "The solver failed because the input matrix is singular");
  // As in NumPy.
  const bool has_vectors = b.rank() == 1 || b.dims() == pick(a.dims(), range(0, a.rank() - 1));
  Value x = solve(found[0], found[1], has_vectors ? unsqueeze(b, b.rank()) : b, left, false);
  if (has_vectors) x = reshape(x, join(batch_of(x), {x.size(-2)}));
  return {x, found[0], found[1], found[2]};
}
LOWER_AS("_linalg_solve_ex", linalg_solve_ex);

Values linalg_inv_ex(Value a, bool checks) {
  const Values found = factor(a);
  if (checks) {
    fault_if(found[2] != 0, ErrorKind::kLinAlg,
             "The inversion could not be completed because the input matrix is singular");
  }
  return {solve(found[0], found[1], identity(a.type()), true, false), found[2]};
}
LOWER(linalg_inv_ex);

}  // namespace
}  // namespace lazuli::lower
