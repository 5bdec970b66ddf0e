// Running sums, products and extremes.
#include "lower/scan.h"

#include "hlo/sketching.h"
#include "lower/lowering.h"
#include "lower/reduction.h"
#include "lower/transcendental.h"

namespace lazuli::lower {
namespace {

Value plus(Value x, Value y) { return x + y; }
Value times(Value x, Value y) { return x * y; }

// XLA recognises a window of this form, and gives it linear cost.
Value scan(Value x, int64_t dim, Value identity, Value (*combine)(Value, Value)) {
  const int64_t axis = wrap_axis(dim, x.rank());
  if (x.rank() == 0 || x.numel() == 0) return x;
  if (is_sketching()) {
    // Padding comes after all that is real, so it needs no mask.
    const auto redo = [=](Padded& padded) {
      return Values{scan(padded.operands[0], axis, padded.operands[1], combine)};
    };
    const Dims labels = range(0, x.rank());
    return sketched({x, convert(identity, widened(x.dtype()))},
                    {.operands = {labels, {}}, .results = {labels}, .ordered = {axis}, .redo = redo})[0];
  }
  Window window{.sizes = Dims(x.rank(), 1), .low = Dims(x.rank(), 0)};
  window.sizes[axis] = x.size(axis);
  window.low[axis] = x.size(axis) - 1;
  return convert(reduce_window(widen(x), identity, window, combine), x.dtype());
}

Value cumsum(Value x, int64_t dim, std::optional<DType> dtype) {
  return running_sum(accumulated(x, dtype), dim);
}
LOWER(cumsum, Strides::kContiguous);

Value cumprod(Value x, int64_t dim, std::optional<DType> dtype) {
  return scan(accumulated(x, dtype), dim, 1, times);
}
LOWER(cumprod, Strides::kContiguous);

// The gradient exponentiates the result, and with it every rounding error.
Value logcumsumexp(Value x, int64_t dim) {
  if (is_complex(x.dtype())) throw Unsupported();
  const DType wide = widest_float(only_float(x).dtype());
  return convert(scan(convert(x, wide), dim, lowest(wide), logaddexp), x.dtype());
}
LOWER_AS("_logcumsumexp", logcumsumexp, Strides::kContiguous);

// Of equal extremes the last counts.
template <Value (*kExtreme)(Value, Value), Value (*kWorst)(DType)>
Values running_extreme(Value x, int64_t dim) {
  const Value values = scan(x, dim, kWorst(x.dtype()), kExtreme);
  if (x.rank() == 0) return {values, constant(int64_t{0}, DType::kInt64)};
  const int64_t axis = wrap_axis(dim, x.rank());
  const Value own = iota({index_dtype(x.size(axis)), x.dims()}, axis);
  return {values, convert(scan(select((x == values) | is_nan(x), own, 0), dim, 0, maximum), DType::kInt64)};
}
LOWER_AS("cummax", running_extreme<maximum, lowest>, Strides::kContiguous);
LOWER_AS("cummin", running_extreme<minimum, highest>, Strides::kContiguous);

}  // namespace

Value running_sum(Value x, int64_t dim) { return scan(x, dim, 0, plus); }

}  // namespace lazuli::lower
