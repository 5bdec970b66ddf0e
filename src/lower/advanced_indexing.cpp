// `x[i, :, j]` and `x[i, :, j] = y`, where i and j are tensors.
#include <algorithm>

#include "hlo/rewrites.h"
#include "lower/lowering.h"
#include "lower/scan.h"

namespace lazuli::lower {
namespace {

bool is_mask(Value index) {
  return index.defined() && (index.dtype() == DType::kBool || index.dtype() == DType::kUInt8);
}

class Selection {
 public:
  Selection(Value x, const Values& indices) {
    // How many elements a mask picks is known only to the data.
    if (std::ranges::any_of(indices, is_mask)) throw Unsupported();
    require(std::ssize(indices) <= x.rank(), ErrorKind::kIndex,
            "too many indices for tensor of dimension {} (got {})", x.rank(), indices.size());
    for (int64_t axis = 0; axis < std::ssize(indices); ++axis) {
      if (indices[axis].defined()) add(axis, indices[axis]);
    }
    require(!axes.empty(), ErrorKind::kIndex, "at least one index must be provided");
    Values columns;
    for (const int64_t axis : axes) {
      columns.push_back(
          unsqueeze(wrapped_index(broadcast_to(indices[axis], batch_), x.size(axis)), std::ssize(batch_)));
    }
    coordinates = concatenate(columns, std::ssize(batch_));
    gathered_dims = join(batch_, pick(x.dims(), other_axes(x.rank(), axes)));

    // The indices' dimensions take the place of the axes that they index if those are adjacent, or else go
    // first.
    const int64_t before = axes.back() - axes.front() + 1 == std::ssize(axes) ? axes.front() : 0;
    const int64_t rank = std::ssize(batch_);
    order = join(join(range(rank, rank + before), range(0, rank)),
                 range(rank + before, std::ssize(gathered_dims)));
  }

  Dims axes;
  Value coordinates;
  Dims gathered_dims;
  Dims order;  // From hlo::gather's order of dimensions to PyTorch's.

 private:
  void add(int64_t axis, Value index) {
    require(index.dtype() == DType::kInt64 || index.dtype() == DType::kInt32, ErrorKind::kIndex,
            "tensors used as indices must be long, int, byte or bool tensors");
    axes.push_back(axis);
    try {
      batch_ = broadcast_shapes(batch_, index.dims());
    } catch (const Error& error) {
      fail(ErrorKind::kIndex, "shape mismatch: indexing tensors could not be broadcast together: {}",
           error.what());
    }
  }

  Dims batch_;
};

Value index(Value x, const Indices& indices) {
  const Selection selection(x, indices);
  return transpose(gather(x, selection.coordinates, selection.axes), selection.order);
}
LOWER(index, Strides::kContiguous);

// How many of the mask's elements before each are true.
Value ranks_in(Value mask) {
  return reshape(running_sum(convert(flatten(mask), DType::kInt64), 0) - 1, mask.dims());
}

// `x[:, mask] = values` keeps the shape of x, so it needs no count of the mask on the host.
Value put_through_mask(Value x, int64_t first, Value mask, Value values, const Combiner& combine) {
  const int64_t end = first + mask.rank();
  require(end <= x.rank() && pick(x.dims(), range(first, end)) == mask.dims(), ErrorKind::kIndex,
          "The shape of the mask {} does not match the shape of the indexed tensor {} at index {}",
          mask.dims(), x.dims(), first);
  mask = convert(mask, DType::kBool);
  const Dims before = pick(x.dims(), range(0, first)), after = dims_from(x, end);
  const int64_t rank = first + 1 + std::ssize(after);
  const int64_t given = values.rank() > std::ssize(after) ? values.size(first - rank) : 1;
  values = broadcast_to(values, join(join(before, {given}), after));
  if (given == 1) {
    values = unreduce(values, x.dims(), range(first, end));
  } else {
    fault_if(sum_all(convert(mask, DType::kInt64)) != given, ErrorKind::kRuntime,
             fmt::format("shape mismatch: the mask does not pick as many elements as the {} given", given));
    values = take_along(values, first, ranks_in(mask));
  }
  return select(broadcast_in_dim(mask, x.dims(), range(first, end)), combine(x, values), x);
}

Value index_put(Value x, const Indices& indices, Value values, bool accumulate) {
  require(values.dtype() == x.dtype(),
          "Index put requires the source and destination dtypes match, got {} for the "
          "destination and {} for the source.",
          x.dtype(), values.dtype());
  const auto combine = [accumulate](Value old, Value update) { return accumulate ? old + update : update; };
  const auto mask = std::ranges::find_if(indices, is_mask);
  if (mask != indices.end() && std::ranges::count_if(indices, &Value::defined) == 1)
    return put_through_mask(x, mask - indices.begin(), *mask, values, combine);
  const Selection selection(x, indices);
  values = broadcast_to(values, pick(selection.gathered_dims, selection.order));
  if (!accumulate && selection.axes.size() == 1) {
    const Value positions = flatten(selection.coordinates);
    const int64_t axis = selection.axes[0];
    const Value own = rewrites().replace_slices(x, axis, positions,
                                                reshape(values, resized(x.dims(), axis, positions.numel())));
    if (own.defined()) return own;
  }
  return scatter(x, selection.coordinates, selection.axes,
                 transpose(values, inverse_permutation(selection.order)), combine);
}
LOWER(index_put, Strides::kLikeFirst, Overlap::kAllowed);

Value index_put_impl(Value x, const Indices& indices, Value values, bool accumulate, Unused /*unsafe*/) {
  return index_put(x, indices, values, accumulate);
}
LOWER_AS("_index_put_impl", index_put_impl, Strides::kLikeFirst, Overlap::kAllowed);

Value masked_scatter(Value x, AsIs mask, Value source) {
  require(mask.dtype() == DType::kBool, "only supports boolean masks, but got mask with dtype {}",
          mask.dtype());
  require(source.dtype() == x.dtype(), "expected self and source to have same dtypes but got {} and {}",
          x.dtype(), source.dtype());
  const Value chosen = broadcast_to(mask, broadcast_shapes(x.dims(), mask.dims())), ranks = ranks_in(chosen);
  fault_if(ranks >= source.numel(), ErrorKind::kRuntime,
           "Number of elements of source < number of ones in mask");
  return select(chosen, take_along(flatten(source), 0, ranks), x);
}
LOWER(masked_scatter, Strides::kContiguous);

// PyTorch's own version selects by the mask, and so would have to wait for it.
Value masked_scatter_backward(Value grad, AsIs mask, const Dims& sizes) {
  const Value chosen = flatten(broadcast_to(mask, grad.dims()));
  const Value at = unsqueeze(select(chosen, ranks_in(chosen), -1), 1);
  return reshape(scatter(full(0, {grad.dtype(), {product(sizes)}}), at, {0}, flatten(grad), replace), sizes);
}
LOWER(masked_scatter_backward, Strides::kContiguous);

}  // namespace
}  // namespace lazuli::lower
