// Sliding blocks: cutting them out, and summing them back.
#include <algorithm>

#include "lower/axis_map.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

// Along one axis.
struct Sliding {
  int64_t size;
  int64_t kernel;
  int64_t stride;
  int64_t dilation = 1;
  int64_t padding = 0;

  int64_t count() const {
    const int64_t room = size + 2 * padding - (kernel - 1) * dilation - 1;
    require(room >= 0, "no block of size {} and dilation {} fits in size {} with padding {}", kernel,
            dilation, size, padding);
    return room / stride + 1;
  }

  // To the first element of every block, then the second of every block, and so on.
  AxisMap cut() const {
    const int64_t blocks = count();
    AxisMap map(size, kernel * blocks);
    for (int64_t i = 0; i < kernel * blocks; ++i) {
      const int64_t input = i % blocks * stride + i / blocks * dilation - padding;
      if (0 <= input && input < size) map.add(i, input);
    }
    return map;
  }
};

std::array<Sliding, 2> over_image(const Dims& sizes, const Dims& kernel, const Dims& dilation,
                                  const Dims& padding, const Dims& stride) {
  for (const Dims* list : {&sizes, &kernel, &dilation, &padding, &stride})
    require(list->size() == 2, "expected a height and a width, but got {}", *list);
  require(std::ranges::min(join(join(kernel, dilation), stride)) > 0 &&
              std::ranges::min(join(padding, sizes)) >= 0,
          "kernel size, dilation and stride should be greater than zero, and padding and output size not "
          "negative, "
          "but got {}, {}, {}, {} and {}",
          kernel, dilation, stride, padding, sizes);
  return {Sliding{sizes[0], kernel[0], stride[0], dilation[0], padding[0]},
          Sliding{sizes[1], kernel[1], stride[1], dilation[1], padding[1]}};
}

Value im2col(Value x, const Dims& kernel, const Dims& dilation, const Dims& padding, const Dims& stride) {
  check_planes(x.dims(), 2);
  const auto [down, across] = over_image({x.size(-2), x.size(-1)}, kernel, dilation, padding, stride);
  const int64_t planes = as_planes(x, 2).size(0);
  Value blocks = across.cut().apply(down.cut().apply(reshape(x, {planes, down.size, across.size}), 1), 2);
  blocks =
      move_axis(reshape(blocks, {planes, down.kernel, down.count(), across.kernel, across.count()}), 3, 2);
  const Dims batch = pick(x.dims(), range(0, x.rank() - 3));
  return reshape(blocks, join(batch, {x.size(-3) * product(kernel), down.count() * across.count()}));
}
LOWER(im2col, Strides::kContiguous);

Value col2im(Value x, const Dims& sizes, const Dims& kernel, const Dims& dilation, const Dims& padding,
             const Dims& stride) {
  check_planes(x.dims(), 1);
  const auto [down, across] = over_image(sizes, kernel, dilation, padding, stride);
  require(x.size(-2) % product(kernel) == 0 && x.size(-1) == down.count() * across.count(),
          "expected an input with a multiple of {} channels and {} x {} sliding blocks, but got the shape {}",
          product(kernel), down.count(), across.count(), x.dims());
  const Dims leading = join(pick(x.dims(), range(0, x.rank() - 2)), {x.size(-2) / product(kernel)});
  const int64_t planes = product(leading);
  x = move_axis(reshape(x, {planes, down.kernel, across.kernel, down.count(), across.count()}), 2, 3);
  x = reshape(x, {planes, down.kernel * down.count(), across.kernel * across.count()});
  x = down.cut().transposed().apply(across.cut().transposed().apply(x, 2), 1);
  return reshape(x, join(leading, sizes));
}
LOWER(col2im, Promote::kSame, Strides::kContiguous);

// Long signals come through here, so the blocks are added by shifting rather than through a table.
Value unfold_backward(Value grad, const Dims& sizes, int64_t dim, int64_t length, int64_t step) {
  require(step > 0, ErrorKind::kValue, "step is {} but must be > 0", step);
  if (grad.numel() == 0) return full(0, {grad.dtype(), sizes});
  if (sizes.empty()) return reshape(grad, {});
  const int64_t axis = wrap_axis(dim, std::ssize(sizes)), count = grad.size(axis);
  if (count == 1) step = length;
  // Each block is cut into pieces of one step. Piece k of all the blocks is one run, k steps along.
  const int64_t pieces = (length + step - 1) / step;
  grad = pad_axis(move_axis(grad, grad.rank() - 1, axis + 1), 0, axis + 1, 0, pieces * step - length);
  Value sum = full(0, {grad.dtype(), sizes});
  for (int64_t k = 0; k < pieces; ++k) {
    const Value run =
        reshape(slice_axis(grad, axis + 1, k * step, (k + 1) * step), resized(sizes, axis, count * step));
    sum = sum + pad_axis(run, 0, axis, k * step, sizes[axis] - (k + count) * step);
  }
  return sum;
}
LOWER(unfold_backward, Promote::kSame, Strides::kContiguous);

}  // namespace
}  // namespace lazuli::lower
