// Layer, batch and group normalisation. A 16-bit input may come with float32 parameters, and then the saved
// statistics are float32 too.
#include "hlo/rewrites.h"
#include "hlo/sketching.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

struct Moments {
  Value mean;
  Value variance;
};

// In two passes: the mean of the squares would lose a small variance beside a large mean.
Moments moments(Value x, const Dims& axes) {
  const Value mean = mean_over(x, axes);
  const Value centered = x - unreduce(mean, x.dims(), axes);
  return {mean, mean_over(centered * centered, axes)};
}

Value standardized(Value x, Value mean, Value inverse_deviation, const Dims& axes) {
  return (x - unreduce(mean, x.dims(), axes)) * unreduce(inverse_deviation, x.dims(), axes);
}

// The gradient through `standardized`, given the sums over `axes` of grad and of grad * standard.
Value standardized_backward(Value grad, Value standard, Value grad_sum, Value product_sum, Value factor,
                            const Dims& axes) {
  const int64_t count = product(pick(grad.dims(), axes));
  const auto spread = [&](Value reduced) { return unreduce(reduced, grad.dims(), axes); };
  return (grad - spread(grad_sum / count) - standard * spread(product_sum / count)) * spread(factor);
}

// Weight and bias are each optional, and constant along `axes`.
Value affine(Value x, Value weight, Value bias, const Dims& axes) {
  if (weight.defined()) x = x * unreduce(widen(weight), x.dims(), axes);
  return bias.defined() ? x + unreduce(widen(bias), x.dims(), axes) : x;
}

// The dtype that the parameters share, or the input's if there are none.
DType parameter_dtype(Value x, const Values& parameters, const Dims& dims) {
  std::optional<DType> shared;
  for (const Value parameter : parameters) {
    if (!parameter.defined()) continue;
    require(parameter.dims() == dims, "expected parameters of shape {} for an input of shape {}, but got {}",
            dims, x.dims(), parameter.dims());
    require(parameter.dtype() == shared.value_or(parameter.dtype()) &&
                (parameter.dtype() == x.dtype() || parameter.dtype() == widened(x.dtype())),
            "mixed dtype: an input of {} cannot have a parameter of {}", x.dtype(), parameter.dtype());
    shared = parameter.dtype();
  }
  return shared.value_or(only_float(x).dtype());
}

// Drops the gradients that nobody wants, and gives the others their dtypes.
Values wanted_gradients(const Values& grads, const Dims& wanted, DType input, DType parameters) {
  Values kept(3);
  for (size_t i = 0; i < 3; ++i) {
    if (wanted[i] != 0) kept[i] = convert(grads[i], i == 0 ? input : parameters);
  }
  return kept;
}

// Layer normalisation as rows, which gives XLA's reductions their simplest form.
Value as_rows(Value x, const Dims& normalized) {
  const int64_t leading = x.rank() - std::ssize(normalized);
  require(!normalized.empty() && leading >= 0 && pick(x.dims(), range(leading, x.rank())) == normalized,
          "Given normalized_shape={}, expected an input whose shape ends with it, but got input of size{}",
          normalized, x.dims());
  return reshape(widen(x), {product(pick(x.dims(), range(0, leading))), product(normalized)});
}

// In a sketch each pass is one node, so that the back end is offered it. Only the number of rows may vary.
constexpr int64_t kRow = 0, kColumn = AxisRule::kWhole;

Value as_vector(Value x) { return x.defined() ? flatten(x) : x; }

// The result, the means, and the reciprocals of the deviations.
Values normalize_rows(Value rows, Value weight, Value bias, double eps) {
  if (is_sketching()) {
    const auto redo = [eps](Padded& padded) {
      return normalize_rows(padded.operands[0], padded.operands[1], padded.operands[2], eps);
    };
    return sketched({rows, as_vector(weight), as_vector(bias)},
                    {.operands = {{kRow, kColumn}, {kColumn}, {kColumn}},
                     .results = {{kRow, kColumn}, {kRow}, {kRow}},
                     .redo = redo});
  }
  if (Values own = rewrites().layer_norm(rows, weight, bias, eps); !own.empty()) return own;
  const auto [mean, variance] = moments(rows, {1});
  const Value rstd = rsqrt(variance + eps);
  return {affine(standardized(rows, mean, rstd, {1}), weight, bias, {0}), mean, rstd};
}

// For the rows, the weight and the bias.
Values normalize_rows_backward(Value grad, Value rows, Value mean, Value rstd, Value weight) {
  if (is_sketching()) {
    const auto redo = [](Padded& padded) {
      Values real;
      for (size_t i = 0; i < 4; ++i) real.push_back(padded.filled(i, {0}, 0));
      return normalize_rows_backward(real[0], real[1], real[2], real[3], padded.operands[4]);
    };
    return sketched({grad, rows, flatten(mean), flatten(rstd), as_vector(weight)},
                    {.operands = {{kRow, kColumn}, {kRow, kColumn}, {kRow}, {kRow}, {kColumn}},
                     .results = {{kRow, kColumn}, {kColumn}, {kColumn}},
                     .redo = redo});
  }
  if (Values own = rewrites().layer_norm_gradient(grad, rows, mean, rstd, weight); !own.empty()) return own;
  const Value standard = standardized(rows, mean, rstd, {1}), scaled = affine(grad, weight, {}, {0});
  return {standardized_backward(scaled, standard, reduce_sum(scaled, {1}), reduce_sum(scaled * standard, {1}),
                                rstd, {1}),
          reduce_sum(grad * standard, {0}), reduce_sum(grad, {0})};
}

Values native_layer_norm(Value x, const Dims& normalized, Value weight, Value bias, double eps) {
  const Value rows = as_rows(only_float(x), normalized);
  const DType saved = parameter_dtype(x, {weight, bias}, normalized);
  const Values results = normalize_rows(rows, weight, bias, eps);
  const Dims kept = ones_at(x.dims(), range(x.rank() - std::ssize(normalized), x.rank()));
  return {reshape(convert(results[0], x.dtype()), x.dims()), reshape(convert(results[1], saved), kept),
          reshape(convert(results[2], saved), kept)};
}
LOWER(native_layer_norm, Strides::kContiguous);

Values native_layer_norm_backward(Value grad, Value x, const Dims& normalized, Value mean, Value rstd,
                                  Value weight, const std::optional<Type>& bias, const Dims& wanted) {
  const Values grads = normalize_rows_backward(as_rows(grad, normalized), as_rows(x, normalized), widen(mean),
                                               widen(rstd), weight);
  const DType parameters = weight.defined() ? weight.dtype() : bias.value_or(x.type()).dtype;
  return wanted_gradients(
      {reshape(grads[0], x.dims()), reshape(grads[1], normalized), reshape(grads[2], normalized)}, wanted,
      x.dtype(), parameters);
}
LOWER(native_layer_norm_backward, Strides::kContiguous);

// Those that a statistic of each channel is taken over.
Dims axes_beside_channels(Value x, bool for_each_sample) {
  return other_axes(x.rank(), for_each_sample ? Dims{0, 1} : Dims{1});
}

Moments channel_moments(Value x, bool for_each_sample = false) {
  const Values own = rewrites().channel_moments(x, for_each_sample);
  return own.empty() ? moments(x, axes_beside_channels(x, for_each_sample)) : Moments{own[0], own[1]};
}

// The sums of grad, and of grad times the standardized x.
Values channel_gradients(Value grad, Value x, Value mean, Value rstd) {
  if (Values own = rewrites().channel_gradients(grad, x, mean, rstd); !own.empty()) return own;
  const Dims axes = axes_beside_channels(x, /*for_each_sample=*/mean.rank() == 2);
  return {reduce_sum(grad, axes), reduce_sum(grad * standardized(x, mean, rstd, axes), axes)};
}

void update_running(Value& running, Value observed, Value momentum) {
  if (running.defined())
    running = convert(momentum * observed + (1 - momentum) * widen(running), running.dtype());
}

Values native_batch_norm(Value x, Value weight, Value bias, Value& running_mean, Value& running_var,
                         bool training, Scalar momentum, double eps) {
  require(x.rank() >= 2, "expected an input of at least 2 dimensions, but got the shape {}", x.dims());
  require(running_mean.defined() == running_var.defined(), ErrorKind::kValue,
          "running_mean and running_var must either both be None or neither be None");
  const DType saved = parameter_dtype(x, {weight, bias, running_mean, running_var}, {x.size(1)});
  const Dims axes = other_axes(x.rank(), {1});
  const auto [mean, variance] =
      training ? channel_moments(widen(x)) : Moments{widen(running_mean), widen(running_var)};
  const Value rstd = rsqrt(variance + eps);
  const Value y = convert(affine(standardized(widen(x), mean, rstd, axes), weight, bias, axes), x.dtype());
  if (!training) return {y, full(0, {saved, {0}}), full(0, {saved, {0}})};
  const auto count = static_cast<double>(product(pick(x.dims(), axes)));
  require(count > 0, "input tensor must have at least one element, but got input_sizes = {}", x.dims());
  update_running(running_mean, mean, momentum);
  update_running(running_var, variance * (count / (count - 1)), momentum);
  return {y, convert(mean, saved), convert(rstd, saved)};
}
LOWER(native_batch_norm, Strides::kAnyInputFormat);
LOWER_AS("_native_batch_norm_legit", native_batch_norm, Strides::kAnyInputFormat);

Values batch_norm_without_stats(Value x, Value weight, Value bias, bool training, Scalar momentum,
                                double eps) {
  Value none;
  return native_batch_norm(x, weight, bias, none, none, training, momentum, eps);
}
LOWER_AS("_native_batch_norm_legit", batch_norm_without_stats, Strides::kAnyInputFormat);

Values native_batch_norm_backward(Value grad, Value x, Value weight, Value running_mean, Value running_var,
                                  Value saved_mean, Value saved_rstd, bool training, double eps,
                                  const Dims& wanted) {
  const Dims axes = other_axes(x.rank(), {1});
  const Value mean = training ? saved_mean : running_mean;
  const Value rstd = training ? widen(saved_rstd) : rsqrt(widen(running_var) + eps);
  const Value standard = standardized(widen(x), widen(mean), rstd, axes);
  grad = widen(grad);
  const Values sums = channel_gradients(grad, widen(x), widen(mean), rstd);
  const Value bias_grad = sums[0], weight_grad = sums[1];
  const Value factor = weight.defined() ? rstd * widen(weight) : rstd;
  const Value x_grad = training ? standardized_backward(grad, standard, bias_grad, weight_grad, factor, axes)
                                : grad * unreduce(factor, x.dims(), axes);
  return wanted_gradients({x_grad, weight_grad, bias_grad}, wanted, x.dtype(),
                          (weight.defined() ? weight : mean).dtype());
}
LOWER(native_batch_norm_backward, Strides::kAnyInputFormat);

// The last result is cuDNN's workspace.
Values batch_norm_with_update(Value x, Value weight, Value bias, Value& running_mean, Value& running_var,
                              Scalar momentum, double eps) {
  Values results = native_batch_norm(x, weight, bias, running_mean, running_var, true, momentum, eps);
  results.push_back(full(0, {DType::kUInt8, {0}}));
  return results;
}
LOWER_AS("_batch_norm_with_update", batch_norm_with_update, Strides::kAnyInputFormat);

// Group normalisation goes by the statistics of each sample's channels, which it then combines. So it never
// reshapes the image, whose channels may lie last.
struct ChannelGroups {
  ChannelGroups(Value x, int64_t batch, int64_t channels, int64_t positions, int64_t count)
      : batch(batch), channels(channels), positions(positions), count(count) {
    require(count > 0 && channels % count == 0,
            "Expected number of channels in input to be divisible by "
            "num_groups, but got input of shape {} and num_groups={}",
            x.dims(), count);
  }

  Value image(Value x) const {
    const bool has_axes = x.rank() > 2 && x.size(0) == batch && x.size(1) == channels;
    return widen(has_axes ? only_float(x) : reshape(only_float(x), {batch, channels, positions}));
  }

  // Between [batch, channel] and [batch, group].
  Value mean_of(Value x) const { return mean_over(reshape(x, {batch, count, channels / count}), {2}); }
  Value for_channels(Value x) const {
    return reshape(unreduce(x, {batch, count, channels / count}, {2}), {batch, channels});
  }

  int64_t batch, channels, positions, count;
};

Values native_group_norm(Value x, Value weight, Value bias, int64_t batch, int64_t channels,
                         int64_t positions, int64_t count, double eps) {
  const ChannelGroups groups(x, batch, channels, positions, count);
  const Value image = groups.image(x);
  const DType saved = parameter_dtype(x, {weight, bias}, {channels});
  const Moments own = channel_moments(image, /*for_each_sample=*/true);
  const Value mean = groups.mean_of(own.mean), apart = own.mean - groups.for_channels(mean);
  const Value rstd = rsqrt(groups.mean_of(own.variance + apart * apart) + eps);
  const Value standard =
      standardized(image, groups.for_channels(mean), groups.for_channels(rstd), range(2, image.rank()));
  const Value y = affine(standard, weight, bias, other_axes(image.rank(), {1}));
  return {reshape(convert(y, x.dtype()), x.dims()), convert(mean, saved), convert(rstd, saved)};
}
LOWER(native_group_norm, Strides::kAnyInputFormat);

Values native_group_norm_backward(Value grad, Value x, Value group_mean, Value group_rstd, Value weight,
                                  int64_t batch, int64_t channels, int64_t positions, int64_t count,
                                  const Dims& wanted) {
  const ChannelGroups groups(x, batch, channels, positions, count);
  const Value image = groups.image(x), mean = groups.for_channels(widen(group_mean)),
              rstd = groups.for_channels(widen(group_rstd));
  const Dims axes = range(2, image.rank());
  grad = reshape(widen(grad), image.dims());
  const Values sums = channel_gradients(grad, image, mean, rstd);
  const auto over_group = [&](Value sum) {
    return groups.for_channels(groups.mean_of(affine(sum, weight, {}, {0})));
  };
  const Value x_grad = standardized_backward(affine(grad, weight, {}, other_axes(image.rank(), {1})),
                                             standardized(image, mean, rstd, axes), over_group(sums[0]),
                                             over_group(sums[1]), rstd, axes);
  return wanted_gradients({reshape(x_grad, x.dims()), reduce_sum(sums[1], {0}), reduce_sum(sums[0], {0})},
                          wanted, x.dtype(), group_mean.dtype());
}
LOWER(native_group_norm_backward, Strides::kAnyInputFormat);

}  // namespace
}  // namespace lazuli::lower
