// The matmuls of a mixture of experts, with shapes that do not depend on the routing. Group g has the rows
// before `ends[g]` that the groups before it have not; the first begins at `start`, or at 0.
//
// A target with a kernel for XLA's ragged dot gets that. Other compilers would multiply every row by every
// matrix. So for them each group is padded to whole blocks of the mean group's size, and the blocks go
// through one batched matmul, which at most doubles the work.
#include "hlo/partitioning.h"
#include "hlo/precision.h"
#include "hlo/rewrites.h"
#include "hlo/target.h"
#include "lower/lowering.h"
#include "lower/matmul.h"
#include "lower/scan.h"

namespace lazuli::lower {
namespace {

Value counting(int64_t count) { return iota({DType::kInt32, {count}}, 0); }

struct MatrixGroups {
  MatrixGroups(Value given_ends, Value start, int64_t rows)
      : rows(rows), count(given_ends.size(0)), ends(clamp(convert(given_ends, DType::kInt32), 0, rows)) {
    first = start.defined() ? clamp(convert(reshape(start, {}), DType::kInt32), 0, rows)
                            : constant(int64_t{0}, DType::kInt32);
    starts = concatenate({reshape(first, {1}), slice_axis(ends, 0, 0, count - 1)}, 0);
    sizes = maximum(ends - starts, 0);
  }

  Value bounds() const { return concatenate({reshape(first, {1}), ends}, 0); }

  // Zeros for the rows of x that are in no group.
  Value masked(Value x) const {
    const Value positions = counting(rows);
    const Value is_inside = (positions >= first) & (positions < slice_axis(ends, 0, count - 1, count));
    return select(unsqueeze(is_inside, 1), x, 0);
  }

  // A ragged dot's first group begins at row 0.
  Value from_first(Value x) const {
    return first.is(0) ? x : dynamic_slice(pad_axis(x, 0, 0, 0, rows), {first, 0}, x.dims());
  }
  Value to_first(Value x) const {
    return first.is(0) ? x : dynamic_slice(pad_axis(x, 0, 0, rows, 0), {rows - first, 0}, x.dims());
  }

  int64_t rows, count;
  Value ends, first, starts, sizes;
};

class Blocks {
 public:
  explicit Blocks(const MatrixGroups& groups)
      : groups_(groups),
        size_((groups.rows + groups.count - 1) / groups.count),
        count_(std::min(groups.rows, groups.rows / size_ + groups.count)) {
    const Value needed = (groups.sizes + (size_ - 1)) / size_, ends = running_sum(needed, 0);
    shifts_ = (ends - needed) * size_ - groups.starts;
    owners_ = group_of(count_, ends);
  }

  // The group of each block.
  Value owners() const { return owners_; }

  // From [row, feature] to [block, slot, feature], with zeros in the unused slots.
  Value pack(Value x) const {
    const auto of_owner = [&](Value of_groups) { return unsqueeze(take_along(of_groups, 0, owners_), 1); };
    const Value rows = reshape(counting(count_ * size_), {count_, size_}) - of_owner(shifts_);
    return select(unsqueeze(rows < of_owner(groups_.ends), 2), take_along(x, 0, rows), 0);
  }

  Value unpack(Value blocks) const {
    const Value slots = counting(groups_.rows) + take_along(shifts_, 0, group_of(groups_.rows, groups_.ends));
    return take_along(reshape(blocks, {count_ * size_, blocks.size(2)}), 0, slots);
  }

 private:
  Value group_of(int64_t positions, Value ends) const {
    const Value earlier = convert(unsqueeze(counting(positions), 1) >= ends, DType::kInt32);
    return minimum(reduce_sum(earlier, {1}), groups_.count - 1);
  }

  const MatrixGroups& groups_;
  int64_t size_, count_;
  Value shifts_;  // From each group's rows to their slots.
  Value owners_;
};

// The axis 0 of x is ragged.
Value ragged_dot(Value x, Value y, const MatrixGroups& groups, const Type& type, std::string_view axes) {
  if (is_float8(x.dtype())) {
    x = convert(x, DType::kBFloat16);
    y = convert(y, DType::kBFloat16);
  }
  return emit("chlo.ragged_dot", {x, y, groups.sizes}, type,
              fmt::format("ragged_dot_dimension_numbers = #chlo.ragged_dot<{}>, {}", axes,
                          precision_attribute(x.dtype(), "chlo")));
}

void check_operands(Value x, Value y, int64_t y_rank, Value ends) {
  require(x.rank() == 2 && y.rank() == y_rank && x.size(1) == y.size(-2) && ends.rank() == 1 &&
              (y_rank == 2 || y.size(0) == ends.size(0)),
          "operands of the shapes {} and {} cannot be multiplied in groups of the shape {}", x.dims(),
          y.dims(), ends.dims());
  only_index(ends);
  require(is_float8(only_float(x).dtype()) ? is_float8(y.dtype()) : y.dtype() == x.dtype(),
          "expected operands of one dtype, but got {} and {}", x.dtype(), y.dtype());
}

// Each row times the matrix of its group.
Value grouped_rows(Value x, Value matrices, Value ends, Value start, DType dtype) {
  check_operands(x, matrices, 3, ends);
  const Type type{dtype, {x.size(0), matrices.size(2)}};
  if (x.numel() == 0 || matrices.numel() == 0) return full(0, type);
  const MatrixGroups groups(ends, start, x.size(0));
  if (const Value own = rewrites().grouped_rows(x, matrices, groups.bounds()); own.defined())
    return convert(own, dtype);
  if (target().has.ragged_matmuls && !restricts_splits()) {
    return groups.masked(groups.to_first(ragged_dot(
        groups.from_first(x), matrices, groups, type,
        "lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1], lhs_ragged_dimensions = [0], "
        "rhs_group_dimensions = [0]")));
  }
  const Blocks blocks(groups);
  const Value left = blocks.pack(x), right = take_along(matrices, 0, blocks.owners());
  return groups.masked(blocks.unpack(dtype == x.dtype() ? multiply(left, right, 3, 3)
                                                        : convert(multiply_to_float32(left, right), dtype)));
}
LOWER_AS("lazuli::grouped_rows", grouped_rows, Strides::kContiguous, Matmuls::kSome);

// For each group, its columns of x times its rows of y.
Value grouped_sums(Value x, Value y, Value ends, Value start, DType dtype) {
  check_operands(x, y, 2, ends);
  const Type type{DType::kFloat32, {ends.size(0), x.size(0), y.size(1)}};
  if (type.numel() == 0 || y.numel() == 0) return full(0, {dtype, type.dims});
  const MatrixGroups groups(ends, start, y.size(0));
  if (const Value own = rewrites().grouped_sums(x, y, groups.bounds()); own.defined())
    return convert(own, dtype);
  x = transpose(x, {1, 0});
  if (target().has.ragged_matmuls && !restricts_splits()) {
    const auto own = [&](Value rows) { return groups.from_first(groups.masked(rows)); };
    return ragged_dot(
        own(x), own(y), groups, {dtype, type.dims},
        "lhs_contracting_dimensions = [0], rhs_contracting_dimensions = [0], lhs_ragged_dimensions = [0]");
  }
  const Blocks blocks(groups);
  const Value terms = multiply_to_float32(transpose(blocks.pack(x), {0, 2, 1}), blocks.pack(y));
  return convert(scatter(full(0, type), unsqueeze(blocks.owners(), 1), {0}, terms, std::plus()), dtype);
}
LOWER_AS("lazuli::grouped_sums", grouped_sums, Strides::kContiguous, Matmuls::kSome);

}  // namespace
}  // namespace lazuli::lower
