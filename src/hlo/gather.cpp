// Reads and writes at coordinates. They are declared in structured.h.
#include <algorithm>
#include <limits>

#include "hlo/elementwise.h"
#include "hlo/module.h"
#include "hlo/padding_rules.h"
#include "hlo/partitioning.h"
#include "hlo/shape.h"
#include "hlo/structured.h"

namespace lazuli::hlo {
namespace {

Dims gathered_dims(Value x, Value indices, const Dims& axes) {
  require(is_integer(indices.dtype()) && indices.size(-1) == std::ssize(axes) && std::ranges::is_sorted(axes),
          "{} indices of shape {} cannot address the dimensions {}", indices.dtype(), indices.dims(), axes);
  return join(pick(indices.dims(), range(0, indices.rank() - 1)), pick(x.dims(), other_axes(x.rank(), axes)));
}

// An axis whose coordinate merely counts along it, such as the batch, is paired with that axis of the
// indices. Then the partitioner knows that each device needs only its own part.
struct Addressing {
  Addressing(Value x, Value coordinates, const Dims& axes) : indices(coordinates), indexed(axes) {
    const Values& columns = coordinates.node().operands;
    if (!is_partitioned() || coordinates.node().op != "stablehlo.concatenate" ||
        columns.size() != axes.size() || columns[0].size(-1) != 1)
      return;
    Values others;
    indexed.clear();
    for (size_t i = 0; i < axes.size(); ++i) {
      const Node& column = columns[i].node();
      const bool counts = column.op == "stablehlo.iota" && column.axes[0] < coordinates.rank() - 1 &&
                          columns[i].size(column.axes[0]) == x.size(axes[i]) &&
                          std::ranges::count(paired_with, column.axes[0]) == 0;
      if (counts && paired.size() + 1 < axes.size()) {
        paired.push_back(axes[i]);
        paired_with.push_back(column.axes[0]);
      } else {
        indexed.push_back(axes[i]);
        others.push_back(columns[i]);
      }
    }
    indices = concatenate(others, coordinates.rank() - 1);
  }

  Value indices;
  Dims indexed, paired;  // Axes of x.
  Dims paired_with;      // Axes of the indices.
};

// The partitioner pads a scatter's indices with an int32, and aborts if they are of another type.
Value narrowed(Value indices, const Dims& sizes) {
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
  if (!is_partitioned() || indices.dtype() == DType::kInt32) return indices;
  require(std::ranges::max(join({0}, sizes)) <= kLargest, ErrorKind::kNotImplemented,
          "under SPMD, an indexed write can reach {} positions along one dimension, but the sizes are {}",
          kLargest, sizes);
  return convert(maximum(minimum(convert(indices, DType::kInt64), kLargest), -1), DType::kInt32);
}

bool is_zeros(Value x) { return x.node().op == "stablehlo.broadcast_in_dim" && x.node().operands[0].is(0); }

// The lookup of an embedding, and its gradient, may split the table's rows, which is how a vocabulary is
// sharded. It sums the devices' parts as a matmul does, and so is wrong on the same meshes.
Dims kept_whole(Value x, const Addressing& at, bool may_be_embedding) {
  const bool is_embedding = may_be_embedding && x.rank() == 2 && at.indexed == Dims{0} && at.paired.empty();
  if (!wrong_splits().indexed_axes) return {};
  return is_embedding && Module::current().splits_contractions ? Dims{} : at.indexed;
}

// Where the updates are split, the partitioner may write its own padding too, or count x more than once.
// Neither can happen to a long list that starts from zeros, such as an embedding's gradient, once it has
// been filled up with updates that are out of range. Any other list is kept whole.
void guard_updates(Value x, const Addressing& at, Value& indices, Value& updates) {
  const int64_t count = Module::current().partitions();
  Dims whole;
  for (const int64_t axis : other_axes(indices.rank() - 1, at.paired_with)) {
    if (!is_zeros(x) || !at.paired.empty() || indices.size(axis) < count) {
      whole.push_back(axis);
      continue;
    }
    const int64_t missing = (count - indices.size(axis) % count) % count;
    indices = pad_axis(indices, -1, axis, 0, missing);
    updates = pad_axis(updates, 0, axis, 0, missing);
  }
  indices = keep_whole(indices, whole);
  updates = keep_whole(updates, whole);
}

bool only_replaces(const Combiner& combine, DType dtype) {
  Builder scratch;
  const Value old = scratch.parameter({dtype, {}}), update = scratch.parameter({dtype, {}});
  return &combine(old, update).node() == &update.node();
}

}  // namespace

Value gather(Value x, Value indices, const Dims& axes) {
  const Type type{x.dtype(), gathered_dims(x, indices, axes)};
  if (x.numel() == 0 || type.numel() == 0) return full(0, type);
  if (is_sketching()) return sketch_gather(x, indices, axes);
  Dims slice_sizes = x.dims();
  for (const int64_t axis : axes) slice_sizes[axis] = 1;
  const int64_t batch_rank = indices.rank() - 1;
  const Addressing at(x, indices, axes);
  const std::string pairs =
      at.paired.empty() ? ""
                        : fmt::format("operand_batching_dims = {}, start_indices_batching_dims = {}, ",
                                      at.paired, at.paired_with);
  return emit(
      "stablehlo.gather", {keep_whole(x, kept_whole(x, at, /*may_be_embedding=*/true)), at.indices}, type,
      fmt::format("dimension_numbers = #stablehlo.gather<offset_dims = {0}, collapsed_slice_dims = {1}, {2}"
                  "start_index_map = {1}, index_vector_dim = {3}>, {4}",
                  range(batch_rank, type.rank()), at.indexed, pairs, batch_rank,
                  array_attribute("slice_sizes", slice_sizes)));
}

Value scatter(Value x, Value indices, const Dims& axes, Value updates, const Combiner& combine) {
  updates = broadcast_to(convert(updates, x.dtype()), gathered_dims(x, indices, axes));
  if (x.numel() == 0 || updates.numel() == 0) return x;
  if (is_sketching()) return sketch_scatter(x, indices, axes, updates, combine);
  if (moves_as_integers(x.dtype()) && only_replaces(combine, x.dtype()))
    return bitcast(
        scatter(bitcast(x, DType::kUInt16), indices, axes, bitcast(updates, DType::kUInt16), combine),
        x.dtype());
  const int64_t batch_rank = indices.rank() - 1;
  const Addressing at(x, indices, axes);
  const std::string pairs =
      at.paired.empty() ? ""
                        : fmt::format("input_batching_dims = {}, scatter_indices_batching_dims = {}, ",
                                      at.paired, at.paired_with);
  indices = narrowed(at.indices, pick(x.dims(), at.indexed));
  if (wrong_splits().scatter_updates) guard_updates(x, at, indices, updates);
  const Dims whole = kept_whole(x, at, is_zeros(x) && !only_replaces(combine, x.dtype()));
  const Node& node = Builder::current().add(
      {.op = "stablehlo.scatter",
       .operands = {keep_whole(x, whole), indices, updates},
       .types = {x.type()},
       .attributes = fmt::format("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = {0}, "
                                 "inserted_window_dims = {1}, {2}scatter_dims_to_operand_dims = {1}, "
                                 "index_vector_dim = {3}>",
                                 range(batch_rank, updates.rank()), at.indexed, pairs, batch_rank),
       .regions = {region({x.dtype(), x.dtype()},
                          [&](const Values& pair) { return Values{combine(pair[0], pair[1])}; })}});
  return keep_whole(Value(&node, 0), whole);
}

}  // namespace lazuli::hlo
