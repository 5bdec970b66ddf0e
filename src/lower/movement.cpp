// Operators that fill, join, pad or rearrange, and compute nothing.
#include <algorithm>

#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

Value fill(Type type, Element value) {
  require(value.rank() == 0, "only supports 0-dimension value tensor but got tensor with {} dimensions.",
          value.rank());
  return full(value, type);
}
LOWER(fill, Strides::kElementwise, Overlap::kAllowed);
LOWER_AS("zero", [](Type type) { return full(0, type); }, Strides::kElementwise, Overlap::kAllowed);
LOWER_AS("lazuli::assign", [](Type type, Value source) { return full(source, type); }, Strides::kElementwise);

// Each element is computed as widely as numbers are, and then rounded.
Value arange(Type type, Special<0.0> start, Special<1.0> step) {
  const Type wide{is_float(type.dtype) ? number_dtype() : DType::kInt64, {type.numel()}};
  return reshape(convert(start + iota(wide, 0) * step, type.dtype), type.dims);
}
LOWER_AS("lazuli::arange", arange, Strides::kContiguous);

Value checked(Value x, Value is_bad, const std::string& message) {
  fault_if(is_bad, ErrorKind::kValue, message);
  return x;
}
LOWER_AS("lazuli::checked", checked, Strides::kContiguous);

Value cat(const Values& tensors, int64_t dim) {
  require(!tensors.empty(), ErrorKind::kValue, "expected a non-empty list of Tensors");
  Values parts;
  for (size_t i = 0; i < tensors.size(); ++i) {
    require(tensors[i].rank() > 0, "zero-dimensional tensor (at position {}) cannot be concatenated", i);
    // PyTorch lets a tensor of shape [0] stand beside any other.
    if (tensors[i].dims() != Dims{0}) parts.push_back(tensors[i]);
  }
  return parts.empty() ? tensors[0] : concatenate(parts, wrap_axis(dim, parts[0].rank()));
}
LOWER(cat, Promote::kExactly, Strides::kSharedInputFormat, Overlap::kRefusedWithAll);

Value flip(Value x, const Dims& dims) { return reverse(x, wrap_axes(dims, x.rank())); }
LOWER(flip, Strides::kElementwise);

Value roll(Value x, const Dims& shifts, const Dims& dims) {
  if (dims.empty() && shifts.size() == 1) return reshape(roll(flatten(x), shifts, {0}), x.dims());
  require(!shifts.empty(), "`shifts` required");
  require(shifts.size() == dims.size(), "shifts and dimensions must align. shifts: {}, dims:{}",
          shifts.size(), dims.size());
  if (x.numel() == 0) return x;
  require(x.rank() > 0, ErrorKind::kIndex, "Dimension specified as {} but tensor has no dimensions", dims[0]);
  for (size_t i = 0; i < dims.size(); ++i) {
    const int64_t axis = wrap_axis(dims[i], x.rank()), size = x.size(axis);
    const int64_t cut = (size - shifts[i] % size) % size;
    x = concatenate({slice_axis(x, axis, cut, size), slice_axis(x, axis, 0, cut)}, axis);
  }
  return x;
}
LOWER(roll, Strides::kSharedInputFormat);

Dims before_channels(Value x, int64_t factor) {
  require(x.rank() >= 3, "expects input to have at least 3 dimensions, but got input with {} dimension(s)",
          x.rank());
  require(0 < factor && factor <= INT32_MAX,
          "expects a positive factor whose square fits in int64, but got {}", factor);
  return pick(x.dims(), range(0, x.rank() - 3));
}

Value pixel_shuffle(Value x, int64_t factor) {
  const Dims batch = before_channels(x, factor);
  require(x.size(-3) % (factor * factor) == 0,
          "expects its input's 'channel' dimension to be divisible by the square of {}, but it is {}", factor,
          x.size(-3));
  const int64_t channels = x.size(-3) / (factor * factor), height = x.size(-2), width = x.size(-1);
  x = transpose(reshape(x, {product(batch) * channels, factor, factor, height, width}), {0, 3, 1, 4, 2});
  return reshape(x, join(batch, {channels, height * factor, width * factor}));
}
LOWER(pixel_shuffle, Strides::kAnyInputFormat);

Value pixel_unshuffle(Value x, int64_t factor) {
  const Dims batch = before_channels(x, factor);
  require(x.size(-2) % factor == 0 && x.size(-1) % factor == 0,
          "expects height and width to be divisible by {}, but got the shape {}", factor, x.dims());
  const int64_t channels = x.size(-3), height = x.size(-2) / factor, width = x.size(-1) / factor;
  x = transpose(reshape(x, {product(batch) * channels, height, factor, width, factor}), {0, 2, 4, 1, 3});
  return reshape(x, join(batch, {channels * factor * factor, height, width}));
}
LOWER(pixel_unshuffle, Strides::kAnyInputFormat);

Value channel_shuffle(Value x, int64_t groups) {
  require(x.rank() > 2 && groups > 0 && x.size(1) % groups == 0,
          "expects an input with > 2 dims whose channels are divisible by groups, but got {} and {}",
          x.dims(), groups);
  const Value grouped = reshape(x, {x.size(0), groups, x.size(1) / groups, product(dims_from(x, 2))});
  return reshape(move_axis(grouped, 1, 2), x.dims());
}
LOWER(channel_shuffle, Strides::kAnyInputFormat);

Value repeat(Value x, const Dims& repeats) {
  require(std::ssize(repeats) >= x.rank(),
          "Number of dimensions of repeat dims can not be smaller than number of dimensions of tensor");
  const Dims padded = join(Dims(repeats.size() - x.rank(), 1), x.dims());
  Dims tiled, own_axes, dims;
  for (int64_t i = 0; i < std::ssize(repeats); ++i) {
    require(repeats[i] >= 0, "Trying to create tensor with negative dimension {}: {}", repeats[i], repeats);
    tiled.insert(tiled.end(), {repeats[i], padded[i]});
    own_axes.push_back(2 * i + 1);
    dims.push_back(repeats[i] * padded[i]);
  }
  return reshape(broadcast_in_dim(reshape(x, padded), tiled, own_axes), dims);
}
LOWER(repeat, Strides::kContiguous);

// How far right of the main diagonal each element of a matrix lies.
Value diagonal_offsets(Value x) {
  require(x.rank() >= 2, "input tensor must have at least 2 dimensions");
  const Type matrix{DType::kInt64, {x.size(-2), x.size(-1)}};
  return iota(matrix, 1) - iota(matrix, 0);
}
LOWER_AS(
    "tril", [](Value x, int64_t last) { return select(diagonal_offsets(x) <= last, x, 0); },
    Strides::kContiguous);
LOWER_AS(
    "triu", [](Value x, int64_t first) { return select(diagonal_offsets(x) >= first, x, 0); },
    Strides::kContiguous);

Value select_backward(Value grad, const Dims& sizes, int64_t dim, int64_t index) {
  const int64_t axis = wrap_axis(dim, std::ssize(sizes)), size = sizes.at(axis);
  if (index < 0) index += size;
  return pad_axis(unsqueeze(grad, axis), 0, axis, index, size - index - 1);
}
LOWER(select_backward, Strides::kContiguous);

Value slice_backward(Value grad, const Dims& sizes, int64_t dim, int64_t start, Unused /*end*/,
                     int64_t step) {
  const int64_t axis = wrap_axis(dim, std::ssize(sizes)), size = sizes.at(axis);
  if (grad.numel() == 0) return full(0, {grad.dtype(), sizes});
  start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, size);
  if (grad.size(axis) == 1) step = 1;
  return pad_axis(grad, 0, axis, start, size - start - ((grad.size(axis) - 1) * step + 1), step - 1);
}
LOWER(slice_backward, Strides::kContiguous);

}  // namespace
}  // namespace lazuli::lower
