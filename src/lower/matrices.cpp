#include "lower/matrices.h"

#include <algorithm>
#include <limits>

#include "hlo/partitioning.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

// That of a TPU's matrix unit.
constexpr int64_t kWidestPanel = 128;

Value whole_matrices(Value x) { return keep_whole(x, {x.rank() - 2, x.rank() - 1}); }

// The operands have one batch.
Value solve_each(Value a, Value b, const TriangularSystem& system) {
  // A partitioned program keeps its batch as it is, since several of those axes may be split.
  if (!restricts_splits()) {
    const Value own = rewrites().trsm(as_stack(a), as_stack(b), system);
    if (own.defined()) return reshape(own, b.dims());
  }
  const Value x =
      whole_matrices(emit("stablehlo.triangular_solve", {whole_matrices(a), whole_matrices(b)}, b.type(),
                          fmt::format("left_side = {}, lower = {}, unit_diagonal = {}, "
                                      "transpose_a = #stablehlo<transpose NO_TRANSPOSE>",
                                      system.is_on_left, system.is_lower, system.has_unit_diagonal)));
  if (system.has_unit_diagonal) return x;
  // XLA may put a one in place of a zero, and so give a finite solution.
  const Value is_singular = reduce_any(diagonal_of(a) == 0, {a.rank() - 2});
  return select(unreduce(is_singular, x.dims(), {x.rank() - 2, x.rank() - 1}),
                std::numeric_limits<double>::quiet_NaN(), x);
}

}  // namespace

Value only_matrices(Value x) {
  require(x.rank() >= 2, "the input must have at least 2 dimensions, but its shape is {}", x.dims());
  return only_if(x.dtype() >= DType::kFloat32, x);
}

Dims batch_of(Value x) { return pick(x.dims(), range(0, x.rank() - 2)); }
int64_t shorter_side(Value x) { return std::min(x.size(-2), x.size(-1)); }

Type matrices_like(Value x, int64_t rows, int64_t columns) {
  return {x.dtype(), join(batch_of(x), {rows, columns})};
}

Value as_stack(Value x, int64_t rank) {
  const int64_t first = x.rank() - rank, count = product(pick(x.dims(), range(0, first)));
  // Going beneath a transposition leaves that for a back end to see.
  if (rank == 2 && x.node().op == "stablehlo.transpose" && !restricts_splits() &&
      x.node().axes == join(range(0, first), {first + 1, first})) {
    return transposed(as_stack(transposed(x)));
  }
  return keep_whole(reshape(x, join({count}, dims_from(x, first))), range(1, rank + 1));
}

Value from_stack(Value stack, const Dims& batch) {
  return reshape(keep_whole(stack, range(1, stack.rank())), join(batch, dims_from(stack, 1)));
}

Value with_batch(Value x, const Dims& batch, int64_t rank) {
  return broadcast_to(x, join(batch, dims_from(x, x.rank() - rank)));
}

Value row_numbers(Value x) { return iota({DType::kInt32, {x.size(-2), 1}}, 0); }
Value column_numbers(Value x) { return iota({DType::kInt32, {1, x.size(-1)}}, 1); }

Value identity(const Type& type) {
  const Value zeros = full(0, type);
  return select(row_numbers(zeros) == column_numbers(zeros), 1, zeros);
}

Value transposed(Value x) { return move_axis(x, x.rank() - 1, x.rank() - 2); }
Value adjoint(Value x) { return transposed(conj(x)); }

Value diagonal_of(Value x) {
  const Value square = with_size(x, shorter_side(x), shorter_side(x));
  return reduce(select(row_numbers(square) == column_numbers(square), square, 0), 0, {x.rank() - 1},
                std::plus());
}

Value upper_triangle(Value x) { return select(row_numbers(x) <= column_numbers(x), x, 0); }

Value unit_lower_triangle(Value x) {
  return select(row_numbers(x) > column_numbers(x), x, identity(x.type()));
}

Value with_size(Value x, int64_t rows, int64_t columns) {
  for (const auto& [axis, size] : {std::pair(x.rank() - 2, rows), std::pair(x.rank() - 1, columns)})
    x = size < x.size(axis) ? slice_axis(x, axis, 0, size) : pad_axis(x, 0, axis, 0, size - x.size(axis));
  return x;
}

Value rows_at(Value x, Value first, int64_t count) {
  return dynamic_slice(x, {0, first, 0}, resized(x.dims(), 1, count));
}

Value columns_at(Value x, Value first, int64_t count) {
  return dynamic_slice(x, {0, 0, first}, resized(x.dims(), 2, count));
}

Value take_rows(Value x, Value order) { return gather(x, coordinates_along(order, 1), {0, 1}); }

Value matrix_product(Value x, Value y) {
  const Dims batch = range(0, x.rank() - 2);
  return sharded_by_operands(
      emit("stablehlo.dot_general", {x, y}, matrices_like(x, x.size(-2), y.size(-1)),
           fmt::format("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = {0}, "
                       "rhs_batching_dimensions = {0}, lhs_contracting_dimensions = [{1}], "
                       "rhs_contracting_dimensions = [{2}]>, precision_config = "
                       "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]",
                       batch, x.rank() - 1, x.rank() - 2)));
}

Value solve_triangular(Value a, Value b, const TriangularSystem& system) {
  const Dims batch = broadcast_shapes(batch_of(a), batch_of(b));
  b = with_batch(b, batch);
  if (b.numel() == 0) return b;
  if (product(batch_of(a)) > 1 || product(batch) == 1 || restricts_splits())
    return solve_each(with_batch(a, batch), b, system);
  // One matrix is not copied for each right-hand side. Those go side by side.
  const int64_t size = a.size(-1), others = b.numel() / size;
  a = reshape(a, {size, size});
  if (!system.is_on_left) return reshape(solve_each(a, reshape(b, {others, size}), system), b.dims());
  const Value sides = move_axis(b, b.rank() - 2, 0);
  return move_axis(reshape(solve_each(a, reshape(sides, {size, others}), system), sides.dims()), 0,
                   b.rank() - 2);
}

Value first_failure(Value has_failed) {
  const int64_t axis = has_failed.rank() - 1;
  const Value none = highest(DType::kInt32), places = iota({DType::kInt32, has_failed.dims()}, axis) + 1;
  const Value first = reduce_min(select(has_failed, places, none), {axis});
  return select(first == none, 0, first);
}

Panels::Panels(int64_t columns)
    : count((columns + kWidestPanel - 1) / kWidestPanel), width((columns + count - 1) / count) {}

}  // namespace lazuli::lower
