#include "lower/qr.h"

#include <algorithm>

#include "hlo/loop.h"
#include "lower/lowering.h"
#include "lower/matrices.h"

namespace lazuli::lower {
namespace {

// For each column of a stack, the one that clears it below row `at`.
struct Reflector {
  Reflector(Value column, Value at) {
    const Value rows = row_numbers(column), head = rows_at(column, at, 1),
                tail = select(rows > at, column, 0);
    const Value tail_size = unsqueeze(reduce_max(abs(tail), {1}), 1);
    // Squares would leave the range of floats.
    const Value scale = maximum(tail_size, abs(head));
    const Value scaled = select(rows >= at, abs(column), 0) / scale;
    const Value norm = scale * sqrt(unsqueeze(reduce_sum(scaled * scaled, {1}), 1));
    const Value is_done = (tail_size == 0) & (imag(head) == 0);
    const Value is_negative = (real(head) < 0) | (1 / real(head) < 0);  // As -0 is.
    image = select(is_done, head, convert(select(is_negative, norm, -norm), head.dtype()));
    tau = select(is_done, 0, (image - head) / image);
    vector = select(rows == at, 1, select(is_done, 0, tail / (head - image)));
  }

  Value vector, tau;
  Value image;  // What becomes of the element on the diagonal. Those below it become 0.
};

// Takes the first `steps` columns of a panel, whose diagonal starts in row `first`.
Reflected reflect_panel(Value panel, Value first, Value steps) {
  const auto step = [](Value j, const Values& state) {
    const Value rest = state[0], top = state[2], at = top + j;
    const Value rows = row_numbers(rest), columns = column_numbers(rest);
    const Reflector reflector(columns_at(rest, j, 1), at);
    const Value overlaps = unsqueeze(reduce_sum(conj(reflector.vector) * rest, {1}), 1);
    const Value changed = select(columns == j, select(rows == at, reflector.image, reflector.vector),
                                 rest - reflector.vector * (conj(reflector.tau) * overlaps));
    return Values{select((rows >= at) & (columns >= j), changed, rest),
                  select(columns == j, reflector.tau, state[1]), top};
  };
  const Values found = for_loop(steps, {panel, full(0, matrices_like(panel, 1, panel.size(2))), first}, step);
  return {found[0], found[1]};
}

// Multiplies x by all of a panel's reflectors at once, as I - V T V^H. Its `tau` is a row.
Value apply_panel(const Reflected& panel, Value first, Value x, bool is_adjoint) {
  const Value below = row_numbers(panel.factors) - first, columns = column_numbers(panel.factors);
  const Value v = select(below > columns, panel.factors, convert(below == columns, x.dtype()));
  const Value overlaps = matrix_product(adjoint(v), v), tau = transposed(panel.tau);
  const Value t = solve_triangular(tau * overlaps, tau * identity(overlaps.type()),
                                   {.is_lower = false, .has_unit_diagonal = true});
  return x - matrix_product(v, matrix_product(is_adjoint ? adjoint(t) : t, matrix_product(adjoint(v), x)));
}

// Q x, or Q^H x.
Value apply_q(const Reflected& qr, Value x, bool is_adjoint) {
  if (x.numel() == 0 || qr.tau.numel() == 0) return x;
  if (const Value own = rewrites().ormqr(qr.factors, qr.tau, x, is_adjoint); own.defined()) return own;
  const int64_t rows = x.size(1);
  const Panels panels(qr.tau.size(1));
  const Value reflectors = with_size(with_size(qr.factors, rows, qr.tau.size(1)), rows, panels.padded());
  const Value tau = with_size(unsqueeze(qr.tau, 1), 1, panels.padded());
  return for_loop(panels.count, {x, reflectors, tau}, [&](Value round, const Values& state) {
    const Value first = (is_adjoint ? round : panels.count - 1 - round) * panels.width;
    const Reflected panel{columns_at(state[1], first, panels.width),
                          columns_at(state[2], first, panels.width)};
    return Values{apply_panel(panel, first, state[0], is_adjoint), state[1], state[2]};
  })[0];
}

Reflected stack_of(Value factors, Value tau) {
  require(only_matrices(factors).dtype() == tau.dtype(), "expected tau to have dtype {}, but got {}",
          factors.dtype(), tau.dtype());
  require(tau.rank() == factors.rank() - 1 && tau.size(-1) <= shorter_side(factors),
          "tau of shape {} does not suit reflectors of shape {}", tau.dims(), factors.dims());
  return {as_stack(factors), as_stack(tau, 1)};
}

Values geqrf(Value a) {
  const Reflected qr = factor_qr(as_stack(only_matrices(a)));
  return {from_stack(qr.factors, batch_of(a)), from_stack(qr.tau, batch_of(a))};
}
LOWER(geqrf, Strides::kColumnMajor);

Value linalg_householder_product(Value factors, Value tau) {
  return from_stack(columns_of_q(stack_of(factors, tau), factors.size(-1)), batch_of(factors));
}
LOWER(linalg_householder_product);

Value ormqr(Value factors, Value tau, Value x, bool left, bool is_adjoint) {
  if (!left) return adjoint(ormqr(factors, tau, adjoint(x), true, !is_adjoint));
  return from_stack(apply_q(stack_of(factors, tau), as_stack(x), is_adjoint), batch_of(x));
}
LOWER(ormqr);

Values linalg_qr(Value a, const std::string& mode) {
  const Reflected qr = factor_qr(as_stack(only_matrices(a)));
  const int64_t inner = mode == "complete" ? a.size(-2) : shorter_side(a);
  return {mode == "r" ? full(0, {a.dtype(), {0}}) : from_stack(columns_of_q(qr, inner), batch_of(a)),
          from_stack(upper_triangle(with_size(qr.factors, inner, a.size(-1))), batch_of(a))};
}
LOWER(linalg_qr);

}  // namespace

Reflected factor_qr(Value a) {
  const int64_t steps = shorter_side(a);
  if (a.numel() == 0) return {a, full(0, {a.dtype(), {a.size(0), steps}})};
  if (const Values own = rewrites().geqrf(a); !own.empty()) return {own[0], own[1]};
  const auto cropped = [&](Value factors, Value tau) {
    return Reflected{with_size(factors, a.size(1), a.size(2)),
                     reshape(with_size(tau, 1, steps), {a.size(0), steps})};
  };
  if (Panels(a.size(2)).count == 1) {
    const Reflected all = reflect_panel(a, constant(int64_t{0}, DType::kInt32), steps);
    return cropped(all.factors, all.tau);
  }
  const Panels panels(steps);
  const auto next_panel = [&](Value round, const Values& state) {
    const Value first = round * panels.width, rest = state[0];
    const Reflected panel =
        reflect_panel(columns_at(rest, first, panels.width), first, minimum(steps - first, panels.width));
    const Value reflected = select(column_numbers(rest) > first, apply_panel(panel, first, rest, true), rest);
    return Values{dynamic_update_slice(reflected, panel.factors, {0, 0, first}),
                  dynamic_update_slice(state[1], panel.tau, {0, 0, first})};
  };
  const Values found = for_loop(panels.count,
                                {with_size(a, a.size(1), std::max(a.size(2), panels.padded())),
                                 full(0, matrices_like(a, 1, panels.padded()))},
                                next_panel);
  return cropped(found[0], found[1]);
}

Value columns_of_q(const Reflected& qr, int64_t count) {
  const Type type = matrices_like(qr.factors, qr.factors.size(1), count);
  if (type.numel() > 0 && qr.tau.numel() > 0) {
    const Value own = rewrites().orgqr(with_size(qr.factors, qr.factors.size(1), count), qr.tau);
    if (own.defined()) return own;
  }
  return apply_q(qr, identity(type), false);
}

}  // namespace lazuli::lower
