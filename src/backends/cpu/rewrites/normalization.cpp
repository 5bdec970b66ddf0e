// Layer norm, batch norm and group norm on our kernels, which make one pass over memory.
#include <optional>

#include "backends/cpu/rewrites/rewrites.h"
#include "hlo/channels_last.h"
#include "hlo/elementwise.h"
#include "hlo/module.h"
#include "hlo/shape.h"
#include "hlo/structured.h"

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

// Along a longer row, the kernels' sums would lose digits.
bool suits_row_kernel(KernelCalls& kernels, Value rows) {
  constexpr int64_t kShortest = 16, kLongest = 16384;
  const bool is_long =
      rows.dtype() == DType::kFloat32 && rows.size(0) > 0 && rows.size(1) >= kShortestLoneRow;
  return (kernels.suit(rows) || (is_long && kernels.are_on())) && !is_off(Family::kLayerNorm) &&
         kShortest <= rows.size(1) && rows.size(1) <= kLongest;
}

Value row_or(double number, Value parameter, Value rows) {
  return parameter.defined() ? reshape(widen(parameter), {rows.size(1)})
                             : full(number, {rows.dtype(), {rows.size(1)}});
}

// A matrix with a column for each channel, or one for each sample, if x lies so and suits the kernels.
std::optional<Value> as_columns(KernelCalls& kernels, Value x, bool for_each_sample) {
  if (!kernels.suit(x) || is_off(Family::kColumns) || x.size(1) < kNarrowestColumns ||
      (x.rank() != 2 && !hides_channels_last(x)))
    return std::nullopt;
  const int64_t rows = x.numel() / x.size(1);
  return reshape(to_channels_last(x),
                 for_each_sample ? Dims{x.size(0), rows / x.size(0), x.size(1)} : Dims{rows, x.size(1)});
}

Values moments_of(KernelCalls& kernels, Value columns) {
  const Type type{columns.dtype(), pick(columns.dims(), other_axes(columns.rank(), {columns.rank() - 2}))};
  return kernels.call(Kernel::kColumnMoments, {unwidened(columns)}, {type, type});
}

// The variance is that within the devices' parts, plus that between them.
Values moments_of_split(KernelCalls& kernels, Value columns) {
  const int64_t count = Module::current().partitions();
  const Values parts =
      moments_of(kernels, reshape(columns, {count, columns.size(0) / count, columns.size(1)}));
  const auto mean_of = [&](Value x) { return reduce(x, 0, {0}, std::plus()) / count; };
  const Value mean = mean_of(parts[0]), offsets = parts[0] - broadcast_to(mean, parts[0].dims());
  return {mean, mean_of(parts[1] + offsets * offsets)};
}

}  // namespace

Values Rewrites::layer_norm(Value rows, Value weight, Value bias, double eps) {
  if (!suits_row_kernel(kernels_, rows)) return {};
  const Type statistic{rows.dtype(), {rows.size(0)}};
  return kernels_.call(Kernel::kLayerNorm,
                       {rows, row_or(1, weight, rows), row_or(0, bias, rows), constant(eps, rows.dtype())},
                       {rows.type(), statistic, statistic});
}

Values Rewrites::layer_norm_gradient(Value grad, Value rows, Value mean, Value rstd, Value weight) {
  if (!suits_row_kernel(kernels_, rows) || !suits_row_kernel(kernels_, grad)) return {};
  const Type parameter{rows.dtype(), {rows.size(1)}};
  return kernels_.call(
      Kernel::kLayerNormGradient,
      {grad, rows, reshape(mean, {rows.size(0)}), reshape(rstd, {rows.size(0)}), row_or(1, weight, rows)},
      {rows.type(), parameter, parameter});
}

Values Rewrites::channel_moments(Value x, bool for_each_sample) {
  const std::optional<Value> columns = as_columns(kernels_, x, for_each_sample);
  if (!columns) return {};
  return (for_each_sample || kernels_.are_on() ? moments_of : moments_of_split)(kernels_, *columns);
}

Values Rewrites::channel_gradients(Value grad, Value x, Value mean, Value rstd) {
  const std::optional<Value> columns = as_columns(kernels_, x, /*for_each_sample=*/mean.rank() == 2);
  if (!columns || grad.type() != x.type()) return {};
  const Value rows = reshape(to_channels_last(grad), columns->dims());
  const Values sums = kernels_.call(Kernel::kColumnSums, {unwidened(rows), unwidened(*columns), mean},
                                    {mean.type(), mean.type()});
  return {sums[0], sums[1] * rstd};
}

}  // namespace lazuli::cpu
