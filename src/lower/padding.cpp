// Padding with a constant, a reflection or the edge. The list of amounts starts at the last dimension, and
// negative amounts crop.
#include <algorithm>

#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

Value constant_pad_nd(Value x, const Dims& padding, Element value) {
  require(padding.size() % 2 == 0, "Length of pad must be even but instead it equals {}", padding.size());
  require(std::ssize(padding) <= 2 * x.rank(),
          "Length of pad should be no more than twice the number of dimensions "
          "of the input. Pad length is {} while the input has {} dimensions.",
          padding.size(), x.rank());
  Dims low(x.rank(), 0), high(x.rank(), 0);
  for (size_t i = 0; i < padding.size() / 2; ++i) {
    const size_t axis = x.rank() - 1 - i;
    low[axis] = padding[2 * i];
    high[axis] = padding[2 * i + 1];
    require(x.dims()[axis] + std::min<int64_t>(low[axis], 0) + std::min<int64_t>(high[axis], 0) >= 0,
            "the padding {} crops more than the input {} holds", padding, x.dims());
  }
  return pad(x, value, low, high);
}
LOWER(constant_pad_nd, Strides::kAnyInputFormat);

enum class Border : bool { kReflect, kReplicate };
enum class Side : bool { kLow, kHigh };

// What is added on one side of an axis of the input.
struct Margin {
  Border border;
  Side side;
  int64_t axis;
  int64_t size;  // Of the input.
  int64_t width;

  // The run of the input that it is made from.
  int64_t source_length() const { return border == Border::kReflect ? width : 1; }
  int64_t source_start() const {
    const int64_t from_edge = border == Border::kReflect ? 1 : 0;
    return side == Side::kLow ? from_edge : size - from_edge - source_length();
  }

  Value of(Value x) const {
    const Value source = slice_axis(x, axis, source_start(), source_start() + source_length());
    return broadcast_to(reverse(source, {axis}), resized(x.dims(), axis, width));
  }

  // Adds the margin's part of the padded gradient to `grad`.
  Value fold(Value padded, Value grad) const {
    if (width == 0) return grad;
    const int64_t start = side == Side::kLow ? 0 : padded.size(axis) - width;
    Value part = slice_axis(padded, axis, start, start + width);
    part = border == Border::kReflect ? reverse(part, {axis}) : unsqueeze(reduce_sum(part, {axis}), axis);
    return grad + pad_axis(part, 0, axis, source_start(), size - source_start() - source_length());
  }
};

template <Border kBorder, int64_t kSpatial>
struct Padding {
  static Value forward(Value x, const Dims& padding) {
    check(x.dims(), padding);
    for (int64_t i = 0; i < kSpatial; ++i) {
      const auto [low, high] = margins(x.dims(), padding, i);
      x = concatenate({low.of(x), x, high.of(x)}, low.axis);
      x = pad_axis(x, 0, low.axis, padding[2 * i] - low.width, padding[2 * i + 1] - high.width);
    }
    return x;
  }

  static Value backward(Value grad, const Type& input, const Dims& padding) {
    check(input.dims, padding);
    for (int64_t i = 0; i < kSpatial; ++i) {
      const auto [low, high] = margins(input.dims, padding, i);
      const Value padded =
          pad_axis(grad, 0, low.axis, low.width - padding[2 * i], high.width - padding[2 * i + 1]);
      require(padded.size(low.axis) == low.width + low.size + high.width,
              "a gradient of shape {} does not suit the input {} and the padding {}", grad.dims(), input.dims,
              padding);
      grad =
          high.fold(padded, low.fold(padded, slice_axis(padded, low.axis, low.width, low.width + low.size)));
    }
    return grad;
  }

  static void check(const Dims& dims, const Dims& padding) {
    require(std::ssize(padding) == 2 * kSpatial, "padding size is expected to be {}, but got: {}",
            2 * kSpatial, padding.size());
    check_planes(dims, kSpatial);
  }

  static std::pair<Margin, Margin> margins(const Dims& dims, const Dims& padding, int64_t i) {
    const int64_t axis = std::ssize(dims) - 1 - i, size = dims[axis], low = padding[2 * i],
                  high = padding[2 * i + 1];
    require(
        kBorder != Border::kReflect || std::max(low, high) < size,
        "Padding size should be less than the corresponding input dimension, but got: padding ({}, {}) at "
        "dimension {} of input {}",
        low, high, axis, dims);
    require(low + size + high > 0, "input {} is too small for the padding {}", dims, padding);
    return {{kBorder, Side::kLow, axis, size, std::max<int64_t>(low, 0)},
            {kBorder, Side::kHigh, axis, size, std::max<int64_t>(high, 0)}};
  }
};
LOWER_PAIR("reflection_pad1d", Padding<Border::kReflect, 1>);
LOWER_PAIR("reflection_pad2d", Padding<Border::kReflect, 2>);
LOWER_PAIR("reflection_pad3d", Padding<Border::kReflect, 3>);
LOWER_PAIR("replication_pad1d", Padding<Border::kReplicate, 1>);
LOWER_PAIR("replication_pad2d", Padding<Border::kReplicate, 2>);
LOWER_PAIR("replication_pad3d", Padding<Border::kReplicate, 3>);

}  // namespace
}  // namespace lazuli::lower
