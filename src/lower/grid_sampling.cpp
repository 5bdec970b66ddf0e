// `grid_sample`: reading an image or a volume at fractional positions.
#include "lower/cubic.h"
#include "lower/lowering.h"
#include "lower/torch_behaviour.h"

namespace lazuli::lower {
namespace {

// The values of PyTorch's two enums.
constexpr int64_t kNearestSample = 1, kBicubicSample = 2;
constexpr int64_t kZeros = 0, kReflection = 2;

// A quantity, and its derivative by the grid's coordinate.
struct Sloped {
  Value value;
  Value slope;
};

// One neighbour of each point along one axis.
struct Tap {
  Value position;
  Sloped weight;
};

struct Sampling {
  int64_t interpolation;
  int64_t padding;
  bool align_corners;

  std::vector<Tap> taps(Value coordinate, int64_t size) const {
    const double half = static_cast<double>(align_corners ? size - 1 : size) / 2;
    Sloped at{(coordinate + 1) * half - (align_corners ? 0 : 0.5), full(half, coordinate.type())};
    if (interpolation != kBicubicSample) at = padded(at, size);
    if (interpolation == kNearestSample) return {{round_to_even(at.value), {1.0, 0.0}}};
    const Value left = floor(at.value), t = at.value - left;
    if (interpolation != kBicubicSample) return {{left, {1 - t, -at.slope}}, {left + 1, {t, at.slope}}};

    const Value a = kCubicSharpness;
    std::vector<Tap> all;
    for (int k = -1; k <= 2; ++k) {
      const Value d = k <= 0 ? t - k : k - t, outward = k <= 0 ? at.slope : -at.slope;
      const Sloped weight = k == 0 || k == 1
                                ? Sloped{cubic_near(d, a), (3 * (a + 2) * d - 2 * (a + 3)) * d * outward}
                                : Sloped{cubic_far(d, a), ((3 * a * d - 10 * a) * d + 8 * a) * outward};
      all.push_back({padded({left + k, at.slope}, size).value, weight});
    }
    return all;
  }

  Sloped padded(Sloped at, int64_t size) const {
    if (padding == kZeros) return at;
    const auto span = static_cast<double>(align_corners ? size - 1 : size);
    if (padding == kReflection && span > 0) {
      const double edge = align_corners ? 0 : -0.5;
      const Value distance = abs(at.value - edge), rest = distance % span;
      const Value is_flipped = floor(distance / span) % 2 != 0;
      at = {select(is_flipped, span - rest, rest) + edge,
            select(is_flipped != (at.value < edge), -at.slope, at.slope)};
    }
    return {clamp(at.value, 0, size - 1), select((at.value <= 0) | (at.value >= size - 1), 0, at.slope)};
  }
};

// The neighbours of each point in all the dimensions, as [batch, point, neighbour]. Keeping them in one array
// makes one gather of them, which compiles many times faster than one for each.
struct Neighbours {
  Value position;  // Within a flattened plane.
  Value inside;
  Value weight;
  Values slopes;  // In the order of the grid's coordinates.

  // Pairs each with every tap along one more dimension.
  Neighbours extended(const std::vector<Tap>& taps, int64_t size) const {
    const Dims pairs = join(weight.dims(), {std::ssize(taps)}),
               merged{pairs[0], pairs[1], pairs[2] * pairs[3]};
    const auto old = [&](Value x) { return reshape(unreduce(x, pairs, {3}), merged); };
    const auto added = [&](auto part) {
      Values columns;
      for (const Tap& tap : taps)
        columns.push_back(unsqueeze(full(part(tap), {weight.dtype(), {pairs[0], pairs[1]}}), 2));
      return reshape(unreduce(concatenate(columns, 2), pairs, {2}), merged);
    };
    const Value at = added([](const Tap& tap) { return tap.position; });
    const Value factor = added([](const Tap& tap) { return tap.weight.value; });
    Neighbours next{old(position) * size + convert(at, DType::kInt64),
                    old(inside) & (at >= 0) & (at < size),
                    old(weight) * factor,
                    {old(weight) * added([](const Tap& tap) { return tap.weight.slope; })}};
    for (const Value slope : slopes) next.slopes.push_back(old(slope) * factor);
    return next;
  }

  Value coordinates() const {
    const Value column = unsqueeze(select(inside, position, -1), 3);
    return concatenate({iota(column.type(), 0), column}, 3);
  }

  // With the channels as one more dimension.
  Value read(Value pixels) const { return gather(pixels, coordinates(), {0, 1}); }
};

Value channels_last(Value x) {
  return move_axis(reshape(x, {x.size(0), x.size(1), product(dims_from(x, 2))}), 1, 2);
}
Value channels_first(Value x, const Dims& dims) { return reshape(move_axis(x, 2, 1), dims); }

template <int64_t kSpatial>
struct GridSampler {
  static Neighbours neighbours(Value x, Value grid, const Sampling& sampling) {
    require(only_float(x).rank() == kSpatial + 2 && grid.rank() == x.rank() && grid.size(0) == x.size(0) &&
                grid.size(-1) == kSpatial && product(dims_from(x, 2)) > 0,
            "expected a {}D input with non-empty spatial dimensions, and a grid of that rank and batch size "
            "with size "
            "{} in its last dimension, but got {} and {}",
            kSpatial + 2, kSpatial, x.dims(), grid.dims());
    require(kSpatial == 2 || sampling.interpolation != kBicubicSample ||
                torch_behaviour().samples_volumes_bicubically,
            "bicubic interpolation only supports 4D input");
    const Dims points{grid.size(0), product(pick(grid.dims(), range(1, kSpatial + 1)))},
        one = join(points, {1});
    Neighbours all{full(0, {DType::kInt64, one}), full(1, {DType::kBool, one}), full(1, {x.dtype(), one})};
    for (int64_t i = 0; i < kSpatial; ++i) {
      const Value coordinate =
          reshape(slice_axis(grid, kSpatial + 1, kSpatial - 1 - i, kSpatial - i), points);
      all = all.extended(sampling.taps(coordinate, x.size(2 + i)), x.size(2 + i));
    }
    return all;
  }

  static Value forward(Value x, Value grid, int64_t interpolation, int64_t padding, bool align_corners) {
    const Neighbours all = neighbours(x, grid, {interpolation, padding, align_corners});
    const Value terms =
        select(unsqueeze(all.inside, 3), all.read(channels_last(x)) * unsqueeze(all.weight, 3), 0);
    return channels_first(reduce_sum(terms, {2}),
                          join({x.size(0), x.size(1)}, pick(grid.dims(), range(1, kSpatial + 1))));
  }

  static Values backward(Value grad, Value x, Value grid, int64_t interpolation, int64_t padding,
                         bool align_corners, const Dims& wanted) {
    const Neighbours all = neighbours(x, grid, {interpolation, padding, align_corners});
    const Value pixels = channels_last(x);
    grad = unsqueeze(channels_last(grad), 2);
    const Value x_grad = scatter(full(0, pixels.type()), all.coordinates(), {0, 1},
                                 grad * unsqueeze(all.weight, 3), std::plus());
    const Value response = reduce_sum(grad * all.read(pixels), {3});
    Values grid_grads;
    for (const Value slope : all.slopes)
      grid_grads.push_back(unsqueeze(reduce_sum(select(all.inside, response * slope, 0), {2}), 2));
    return {wanted[0] != 0 ? channels_first(x_grad, x.dims()) : Value(),
            reshape(concatenate(grid_grads, 2), grid.dims())};
  }
};
LOWER_AS("grid_sampler_2d", GridSampler<2>::forward, Promote::kSame, Strides::kContiguous);
LOWER_AS("grid_sampler_3d", GridSampler<3>::forward, Promote::kSame, Strides::kContiguous);
LOWER_AS("grid_sampler_2d_backward", GridSampler<2>::backward, Promote::kSame, Strides::kContiguous);
LOWER_AS("grid_sampler_3d_backward", GridSampler<3>::backward, Promote::kSame, Strides::kContiguous);

}  // namespace
}  // namespace lazuli::lower
