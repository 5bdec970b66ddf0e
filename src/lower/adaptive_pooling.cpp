// Pooling to a given output size.
#include <algorithm>

#include "hlo/table.h"
#include "lower/axis_map.h"
#include "lower/lowering.h"
#include "lower/ordering.h"

namespace lazuli::lower {
namespace {

// Along one axis, output i pools the inputs from start(i) up to end(i).
struct Bins {
  int64_t inputs;
  int64_t outputs;

  int64_t start(int64_t i) const { return i * inputs / outputs; }
  int64_t end(int64_t i) const { return ((i + 1) * inputs + outputs - 1) / outputs; }

  AxisMap average() const {
    AxisMap map(inputs, outputs);
    for (int64_t i = 0; i < outputs; ++i) {
      for (int64_t j = start(i); j < end(i); ++j) map.add(i, j, 1 / static_cast<double>(end(i) - start(i)));
    }
    return map;
  }

  // A row for each output. Short bins repeat their last input.
  Value members() const {
    int64_t width = 1;
    for (int64_t i = 0; i < outputs; ++i) width = std::max(width, end(i) - start(i));
    Dims all;
    for (int64_t i = 0; i < outputs; ++i) {
      for (int64_t k = 0; k < width; ++k) all.push_back(std::min(start(i) + k, end(i) - 1));
    }
    return reshape(table(all), {outputs, width});
  }
};

void check_sizes(Value x, const Dims& sizes, int64_t spatial) {
  check_planes(only_float(x).dims(), spatial);
  require(std::ssize(sizes) == spatial && std::ranges::min(sizes) >= 0,
          "output_size must have {} elements that are greater than or equal to 0, but got {}", spatial,
          sizes);
}

template <int64_t kSpatial>
struct AdaptiveAverage {
  static Value forward(Value x, const Dims& sizes) {
    check_sizes(x, sizes, kSpatial);
    for (int64_t axis = x.rank() - kSpatial; const int64_t size : sizes) {
      x = Bins{x.size(axis), size}.average().apply(x, axis);
      ++axis;
    }
    return x;
  }

  static Value backward(Value grad, const Type& input) {
    for (int64_t axis = grad.rank() - kSpatial; axis < grad.rank(); ++axis)
      grad = Bins{input.dims.at(axis), grad.size(axis)}.average().transposed().apply(grad, axis);
    return grad;
  }
};
LOWER_PAIR("_adaptive_avg_pool2d", AdaptiveAverage<2>);
LOWER_PAIR("_adaptive_avg_pool3d", AdaptiveAverage<3>);
LOWER_AS("adaptive_avg_pool2d", AdaptiveAverage<2>::forward, Promote::kSame, Strides::kAnyInputFormat);
LOWER_PAIR("adaptive_avg_pool3d", AdaptiveAverage<3>);

// The maximum of each plane's elements at `members`, over its last `spatial` axes, and where that is.
Values pick_largest(Value x, Value members, int64_t spatial) {
  const int64_t leading = x.rank() - spatial;
  const Value planes = reshape(x, join(pick(x.dims(), range(0, leading)), {as_planes(x, spatial).size(1)}));
  const Value candidates = take_along(planes, leading, members);
  return reduce({candidates, broadcast_to(members, candidates.dims())},
                {lowest(x.dtype()), highest(DType::kInt64)},
                range(candidates.rank() - spatial, candidates.rank()), keep_extreme(Extreme::kMax));
}

template <int64_t kSpatial>
Values adaptive_max_pool(Value x, const Dims& sizes) {
  check_sizes(x, sizes, kSpatial);
  Value members = constant(int64_t{0}, DType::kInt64);
  for (int64_t i = 0; i < kSpatial; ++i) {
    const int64_t inputs = x.size(i - kSpatial);
    const Value bins = Bins{inputs, sizes[i]}.members();
    const Dims dims = resized(resized(Dims(2 * kSpatial, 1), i, bins.size(0)), kSpatial + i, bins.size(1));
    members = members * inputs + reshape(bins, dims);
  }
  return pick_largest(x, members, kSpatial);
}
LOWER_AS("adaptive_max_pool2d", adaptive_max_pool<2>, Strides::kAnyInputFormat);
LOWER_AS("adaptive_max_pool3d", adaptive_max_pool<3>, Strides::kAnyInputFormat);

}  // namespace
}  // namespace lazuli::lower
