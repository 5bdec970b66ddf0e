#include "hlo/padding_rules.h"

#include <algorithm>

#include "hlo/elementwise.h"
#include "hlo/rewrites.h"
#include "hlo/shape.h"
#include "hlo/threefry.h"

namespace lazuli::hlo {
namespace {

constexpr int64_t kWhole = AxisRule::kWhole;

// The inputs and then their identities, with the body that combines them.
struct Accumulation {
  Accumulation(const Values& inputs, const Values& identities, const Body& combine) : operands(inputs) {
    std::vector<DType> dtypes(2 * inputs.size());
    for (size_t i = 0; i < dtypes.size(); ++i) dtypes[i] = inputs[i % inputs.size()].dtype();
    for (size_t i = 0; i < inputs.size(); ++i) operands.push_back(convert(identities.at(i), dtypes[i]));
    body = detached(combine, dtypes);
    labels.assign(inputs.size(), range(0, inputs[0].rank()));
    labels.resize(operands.size());
  }

  static Values inputs_of(Padded& padded, const Dims& axes) {
    const size_t count = padded.operands.size() / 2;
    Values inputs;
    for (size_t i = 0; i < count; ++i) inputs.push_back(padded.filled(i, axes, padded.operands[count + i]));
    return inputs;
  }

  static Values identities_of(const Padded& padded) {
    return {padded.operands.begin() + std::ssize(padded.operands) / 2, padded.operands.end()};
  }

  Values operands;
  Body body;
  std::vector<Dims> labels;
};

// Beyond its true size an input holds what the window's own padding does, so the end of that padding is free.
void fit_to_result(Window& window, size_t i, int64_t input_size, std::optional<int64_t> result_size) {
  if (!result_size || *result_size == 0 || input_size == 0) return;
  window.high[i] = (*result_size - 1) * window.strides[i] + (window.sizes[i] - 1) * window.dilations[i] -
                   window.low[i] - (input_size - 1) * window.input_dilations[i];
}

// Operand 0 is indexed along `axes` by operand 1. `place` gets a column of coordinates and the axis's size.
Value placed_coordinates(Padded& padded, Value indices, const Dims& axes,
                         const std::function<Value(Value, Value, int64_t)>& place) {
  if (std::ranges::none_of(axes, [&](int64_t axis) { return padded.is_padded(0, axis); })) return indices;
  const int64_t last = indices.rank() - 1;
  Values columns;
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    Value& column = columns.emplace_back(slice_axis(indices, last, i, i + 1));
    if (padded.is_padded(0, axes[i]))
      column = place(column, convert(padded.size(0, axes[i]), indices.dtype()), axes[i]);
  }
  return concatenate(columns, last);
}

// Of the array, the indices, and what lies at them.
std::vector<Dims> indexing_labels(Value x, Value indices, const Dims& axes) {
  const Dims batch = range(x.rank(), x.rank() + indices.rank() - 1);
  return {range(0, x.rank()), join(batch, {kWhole}), join(batch, other_axes(x.rank(), axes))};
}

Value signed_indices(Value indices) {
  return indices.dtype() == DType::kInt32 ? indices : convert(indices, DType::kInt64);
}

}  // namespace

Values sketch_reduce(const Values& inputs, const Values& identities, const Dims& axes, const Body& body) {
  const Accumulation all(inputs, identities, body);
  return sketched(all.operands, {.operands = all.labels,
                                 .results = std::vector(inputs.size(), other_axes(inputs[0].rank(), axes)),
                                 .redo = [axes, body = all.body](Padded& padded) {
                                   return reduce(Accumulation::inputs_of(padded, axes),
                                                 Accumulation::identities_of(padded), axes, body);
                                 }});
}

Value sketch_reduction(Value x, Value identity, const Dims& axes, Value (*reduction)(Value, const Dims&)) {
  return sketched({x, convert(identity, x.dtype())},
                  {.operands = {range(0, x.rank()), {}},
                   .results = {other_axes(x.rank(), axes)},
                   .redo = [axes, reduction](Padded& padded) {
                     return Values{reduction(padded.filled(0, axes, padded.operands[1]), axes)};
                   }})[0];
}

Values sketch_reduce_window(const Values& inputs, const Values& identities, const Window& window,
                            const Body& body) {
  const Accumulation all(inputs, identities, body);
  const int64_t rank = inputs[0].rank();
  AxisRule rule{.operands = all.labels};
  Dims sliding, labels = range(0, rank);
  for (int64_t i = 0; i < rank; ++i) {
    if (window.sizes[i] == 1 && window.strides[i] == 1 && window.input_dilations[i] == 1 &&
        window.low[i] == 0 && window.high[i] == 0)
      continue;
    sliding.push_back(i);
    labels[i] += rank;
    rule.ordered.insert(rule.ordered.end(), {i, labels[i]});
    rule.ratios.push_back({i, labels[i], window.input_dilations[i], window.strides[i]});
  }
  rule.results.assign(inputs.size(), labels);
  rule.redo = [window, sliding, body = all.body](Padded& padded) {
    Window fitted = window;
    for (const int64_t i : sliding)
      fit_to_result(fitted, i, padded.operands[0].size(i), padded.result_size(i));
    return reduce_window(Accumulation::inputs_of(padded, sliding), Accumulation::identities_of(padded),
                         fitted, body);
  };
  return sketched(all.operands, std::move(rule));
}

Value sketch_dot(Value x, Value y, const DotAxes& x_axes, const DotAxes& y_axes) {
  const Dims x_shared = join(x_axes.batch, x_axes.contracting),
             y_shared = join(y_axes.batch, y_axes.contracting);
  Dims of_y = range(x.rank(), x.rank() + y.rank());
  for (size_t i = 0; i < y_shared.size(); ++i) of_y[y_shared[i]] = x_shared[i];
  const Dims of_result =
      join(join(x_axes.batch, other_axes(x.rank(), x_shared)), pick(of_y, other_axes(y.rank(), y_shared)));
  // Zeros on one side would not do, since the other may hold NaN.
  return sketched(
      {x, y}, {.operands = {range(0, x.rank()), of_y},
               .results = {of_result},
               .contracts = true,
               .redo = [x_axes, y_axes](Padded& padded) {
                 const Value left = padded.filled(0, x_axes.contracting, 0);
                 return Values{dot_general(left, padded.filled(1, y_axes.contracting, 0), x_axes, y_axes)};
               }})[0];
}

Value sketch_convolution(Value x, Value kernel, const Convolution& spec) {
  enum Label : uint8_t { kBatch, kSummed, kFeature, kFirstSpatial };
  const auto spatial = std::ssize(spec.input.spatial);
  const auto labels = [&](const ConvolutionAxes& axes, int64_t batch, int64_t feature, int64_t turn) {
    const int64_t first = kFirstSpatial + turn * spatial;
    return pick(join({batch, feature}, range(first, first + spatial)),
                inverse_permutation(join({axes.batch, axes.feature}, axes.spatial)));
  };
  const auto unless = [](bool is_grouped, Label label) { return is_grouped ? kWhole : int64_t{label}; };
  const int64_t batch = unless(spec.batch_groups > 1, kBatch),
                summed = unless(spec.feature_groups > 1, kSummed),
                feature = unless(spec.batch_groups > 1 || spec.feature_groups > 1, kFeature);
  AxisRule rule{.operands = {labels(spec.input, batch, summed, 0), labels(spec.kernel, feature, summed, 1)},
                .results = {labels(spec.output, batch, feature, 2)},
                .ordered = range(kFirstSpatial, kFirstSpatial + 3 * spatial)};
  for (int64_t i = 0; i < spatial; ++i) {
    rule.ratios.push_back({kFirstSpatial + i, kFirstSpatial + 2 * spatial + i, spec.window.input_dilations[i],
                           spec.window.strides[i]});
  }
  rule.redo = [spec](Padded& padded) {
    const Value input = padded.filled(0, join({spec.input.feature}, spec.input.spatial), 0);
    const Value weights = padded.filled(1, join({spec.kernel.feature}, spec.kernel.spatial), 0);
    Convolution fitted = spec;
    fitted.window.sizes = pick(weights.dims(), spec.kernel.spatial);
    for (size_t i = 0; i < spec.input.spatial.size(); ++i)
      fit_to_result(fitted.window, i, input.size(spec.input.spatial[i]),
                    padded.result_size(spec.output.spatial[i]));
    return Values{convolution(input, weights, fitted)};
  };
  return sketched({x, kernel}, std::move(rule))[0];
}

Value sketch_gather(Value x, Value indices, const Dims& axes) {
  const std::vector<Dims> labels = indexing_labels(x, indices, axes);
  return sketched(
      {x, signed_indices(indices)},
      {.operands = {labels[0], labels[1]}, .results = {labels[2]}, .redo = [axes](Padded& padded) {
         const auto clamped = [&](Value column, Value size, int64_t axis) {
           return padded.places(0, axis, clamp(column, 0, size - 1));
         };
         return Values{
             gather(padded.operands[0], placed_coordinates(padded, padded.operands[1], axes, clamped), axes)};
       }})[0];
}

Value sketch_scatter(Value x, Value indices, const Dims& axes, Value updates, const Combiner& combine) {
  const Body body =
      detached([&](const Values& pair) { return Values{combine(pair[0], pair[1])}; }, {x.dtype(), x.dtype()});
  const auto redo = [axes, body](Padded& padded) {
    const auto or_skipped = [&](Value column, Value size, int64_t axis) {
      return select((column >= 0) & (column < size), padded.places(0, axis, column), -1);
    };
    const Value real = padded.filled(1, range(0, padded.operands[1].rank() - 1), -1);
    return Values{scatter(padded.operands[0], placed_coordinates(padded, real, axes, or_skipped), axes,
                          padded.operands[2],
                          [&](Value old, Value update) { return body({old, update})[0]; })};
  };
  return sketched(
      {x, signed_indices(indices), updates},
      {.operands = indexing_labels(x, indices, axes), .results = {range(0, x.rank())}, .redo = redo})[0];
}

Values sketch_sort(const Values& inputs, int64_t axis, const Body& comes_before) {
  std::vector<DType> dtypes;
  for (const Value input : inputs) dtypes.insert(dtypes.end(), 2, input.dtype());
  const auto redo = [axis, body = detached(comes_before, dtypes)](Padded& padded) {
    Values all = padded.operands;
    if (!padded.is_padded(0, axis)) return sort_by_all(all, axis, body);
    all.push_back(broadcast_in_dim(padded.is_real(0, axis), all[0].dims(), {axis}));
    all = sort_by_all(all, axis, [&](const Values& pairs) {
      const Value early_is_real = pairs[pairs.size() - 2], late_is_real = pairs.back();
      return Values{early_is_real & (~late_is_real | body({pairs.begin(), pairs.end() - 2})[0])};
    });
    all.pop_back();
    return all;
  };
  const std::vector labels(inputs.size(), range(0, inputs[0].rank()));
  return sketched(inputs, {.operands = labels, .results = labels, .ordered = {axis}, .redo = redo});
}

// An element's bits follow from its true position alone, and not from how many are drawn.
Value sketch_random_bits(Value key, const Type& type) {
  const auto redo = [type](Padded& padded) {
    const Value seed = padded.operands[0], positions = padded.result_positions();
    if (!positions.defined()) return Values{random_bits(seed, type)};
    const Value own = rewrites().random_bits(seed, {type.dtype, {positions.numel()}});
    if (own.defined()) return Values{gather(own, unsqueeze(positions, positions.rank()), {0})};
    return Values{
        threefry_at(seed, convert(positions, unsigned_dtype(byte_width(positions.dtype()))), type.dtype)};
  };
  return sketched({key}, {.operands = {{}}, .results = {range(0, type.rank())}, .redo = redo})[0];
}

}  // namespace lazuli::hlo
