// Matmuls with weights of four bits, as PyTorch packs them for the CPU. See aten/int4_matmul.cpp.
#include "hlo/rewrites.h"
#include "lower/lowering.h"
#include "lower/matmul.h"

namespace lazuli::lower {
namespace {

// A byte holds neighbouring columns, or else two that are half a panel apart.
Value by_panels(Value x, Value panels, Value scales_and_zeros, bool holds_neighbours) {
  if (const Value own = holds_neighbours ? Value() : rewrites().int4_matmul(x, panels, scales_and_zeros);
      own.defined())
    return own;
  const int64_t axis = holds_neighbours ? 3 : 2, groups = scales_and_zeros.size(0),
                columns = scales_and_zeros.size(1);
  const Value nibbles = concatenate({unsqueeze(panels & 15, axis), unsqueeze(panels >> 4, axis)}, axis);
  const Value integers = reshape(move_axis(nibbles, 1, 0), {groups, x.size(1) / groups, columns});
  const auto part = [&](int64_t i) {
    return widen(reshape(slice_axis(scales_and_zeros, 2, i, i + 1), {groups, 1, columns}));
  };
  const Value weights = (convert(integers, DType::kFloat32) - 8) * part(0) + part(1);
  return multiply(x, convert(reshape(weights, {x.size(1), columns}), x.dtype()), 2, 2);
}

Value int4_matmul(Value x, Value packed, int64_t group, Value scales_and_zeros, int64_t panel,
                  bool holds_neighbours) {
  require(x.rank() == 2 && widened(x.dtype()) == DType::kFloat32 && !is_float8(x.dtype()),
          "expected a matrix of 16-bit or 32-bit floats, but got {} {}", x.dtype(), x.dims());
  const int64_t depth = x.size(1);
  require(packed.dtype() == DType::kUInt8 && packed.rank() == 2 && 2 * packed.size(1) == depth &&
              packed.numel() > 0 && packed.size(0) % 16 == 0,
          "expected uint8 weights of the shape [a multiple of 16, {} / 2], but got {} {}", depth,
          packed.dtype(), packed.dims());
  require((group == 32 || group == 64 || group == 128 || group == 256) && depth % group == 0,
          "expected a group size of 32, 64, 128 or 256 that divides {}, but got {}", depth, group);
  const int64_t columns = packed.size(0);
  const Dims wanted{depth / group, columns, 2};
  require(scales_and_zeros.type() == Type{x.dtype(), wanted},
          "expected scales and zeros of {} {}, but got {} {}", x.dtype(), wanted, scales_and_zeros.dtype(),
          scales_and_zeros.dims());
  require(panel > 0 && panel % 2 == 0, "a panel must have an even number of columns, but has {}", panel);

  Values parts;
  const auto add_part = [&](int64_t first, int64_t end, int64_t width, bool with_neighbours) {
    if (first == end) return;
    const Value panels =
        reshape(slice_axis(packed, 0, first, end), {(end - first) / width, depth, width / 2});
    parts.push_back(by_panels(x, panels, slice_axis(scales_and_zeros, 1, first, end), with_neighbours));
  };
  const int64_t rest = columns % panel;
  add_part(0, columns - rest, panel, holds_neighbours);
  add_part(columns - rest, columns, rest, /*with_neighbours=*/true);
  return concatenate(parts, 1);
}
LOWER_AS("lazuli::int4_matmul", int4_matmul, Strides::kContiguous, Matmuls::kSome);

}  // namespace
}  // namespace lazuli::lower
