// Reads and writes at positions that a tensor gives along one dimension.
#include <algorithm>

#include "hlo/rewrites.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

// As coordinates along one axis, for hlo::gather and hlo::scatter.
Value as_coordinates(Value index, int64_t size) {
  return unsqueeze(checked_index(only_index(index), size, ErrorKind::kIndex), index.rank());
}

Value index_select(Value x, int64_t dim, Value index) {
  const int64_t axis = wrap_axis(dim, x.rank());
  require(index.rank() <= 1, ErrorKind::kIndex, "Index is supposed to be a vector");
  require(x.rank() > 0 || index.numel() == 1, "Index to scalar can have only 1 value, got {} value(s)",
          index.numel());
  const Value source = at_least_1d(x);
  const Value picked =
      move_axis(gather(source, as_coordinates(flatten(index), source.size(axis)), {axis}), 0, axis);
  return x.rank() == 0 ? reshape(picked, {}) : picked;
}
LOWER(index_select, Strides::kContiguous, Overlap::kRefusedWithAll);

// Writes `updates` into a tensor at positions that were fixed before.
using Writer = std::function<Value(Value x, Value updates, const Combiner& combine)>;

Value write_reduced(const Writer& write, Value x, Value source, std::string_view reduction,
                    bool include_self) {
  const auto reduced = [&](Value identity, const Combiner& combine) {
    return write(include_self ? x : write(x, identity.weakened(), replace), source, combine);
  };
  if (reduction == "sum") return reduced(0, std::plus());
  if (reduction == "prod") return reduced(1, std::multiplies());
  if (reduction == "amax" || reduction == "max") return reduced(lowest(x.dtype()), maximum);
  if (reduction == "amin" || reduction == "min") return reduced(highest(x.dtype()), minimum);
  require(reduction == "mean", "reduce argument must be either sum, prod, mean, amax or amin, got {}",
          reduction);
  const Value sums = reduced(0, std::plus());
  const Value counts = maximum(write(full(include_self, {DType::kInt64, x.dims()}), 1, std::plus()), 1);
  if (is_inexact(x.dtype())) return sums / convert(counts, x.dtype());
  const Value wide = convert(sums, DType::kInt64);
  return convert(wide / counts - convert(wide % counts < 0, DType::kInt64), x.dtype());
}

Writer slice_writer(Value x, int64_t dim, Value index, Value source) {
  const int64_t axis = wrap_axis(dim, x.rank());
  require(index.rank() <= 1, ErrorKind::kIndex, "Index is supposed to be a vector, but got dim: {}",
          index.rank());
  const Dims target = at_least_1d(x).dims();
  require(
      source.weak() || at_least_1d(source).dims() == resized(target, axis, index.numel()),
      "source tensor shape {} must match self tensor shape {}, except for having the {} indices' number at "
      "dimension {}",
      source.dims(), x.dims(), index.numel(), axis);
  const Value rows = as_coordinates(flatten(index), target[axis]);
  return [=](Value into, Value updates, const Combiner& combine) {
    if (!updates.weak()) updates = move_axis(at_least_1d(updates), axis, 0);
    return reshape(scatter(at_least_1d(into), rows, {axis}, updates, combine), into.dims());
  };
}

Value index_add(Value x, int64_t dim, AsIs index, Value source, Special<1.0> alpha) {
  return slice_writer(x, dim, index, source)(x, source * alpha, std::plus());
}
LOWER(index_add, Promote::kSame, Strides::kContiguous, Overlap::kRefusedWithOthers);

Value index_copy(Value x, int64_t dim, AsIs index, Value source) {
  require(source.dtype() == x.dtype(), "self and source expected to have the same dtype, but got {} and {}",
          x.dtype(), source.dtype());
  const Writer write = slice_writer(x, dim, index, source);
  const Value own =
      rewrites().replace_slices(x, wrap_axis(dim, x.rank()), flatten(convert(index, DType::kInt64)), source);
  return own.defined() ? own : write(x, source, replace);
}
LOWER(index_copy, Strides::kContiguous, Overlap::kRefusedWithOthers);

Value index_reduce(Value x, int64_t dim, AsIs index, Value source, const std::string& reduction,
                   bool include_self) {
  require(reduction != "sum", "Expected reduce to be one of prod, mean, amax or amin but got sum.");
  return write_reduced(slice_writer(x, dim, index, source), x, source, reduction, include_self);
}
LOWER(index_reduce, Promote::kSame, Strides::kContiguous, Overlap::kRefusedWithOthers);

Value index_fill(Value x, int64_t dim, AsIs index, Element value) {
  require(index.dtype() == DType::kInt64, ErrorKind::kIndex, "Expected dtype int64 for index.");
  require(value.rank() == 0,
          "only supports a 0-dimensional value tensor, but got tensor with {} dimension(s).", value.rank());
  const Value wrapped = wrapped_index(index, at_least_1d(x).size(wrap_axis(dim, x.rank())));
  return slice_writer(x, dim, wrapped, value.weakened())(x, value.weakened(), replace);
}
LOWER(index_fill, Strides::kLikeFirst, Overlap::kAllowed);

Value flat_positions(Value x, Value index) {
  require(index.dtype() == DType::kInt64, "Expected a long tensor for index, but got {}", index.dtype());
  return unsqueeze(wrapped_index(flatten(index), x.numel()), 1);
}

Value take(Value x, Value index) {
  return reshape(gather(flatten(x), flat_positions(x, index), {0}), index.dims());
}
LOWER(take, Strides::kContiguous, Overlap::kRefusedWithAll);

Value put(Value x, AsIs index, Value source, bool accumulate) {
  require(source.numel() == index.numel(), ErrorKind::kIndex,
          "Expected source and index to have the same number of elements, but got {} and {}", source.numel(),
          index.numel());
  const Combiner combine = accumulate ? Combiner(std::plus()) : replace;
  return reshape(scatter(flatten(x), flat_positions(x, index), {0}, flatten(source), combine), x.dims());
}
LOWER(put, Promote::kSame, Strides::kLikeFirst, Overlap::kRefusedWithOthers);

// For gather and scatter, where the index has the tensor's rank and is no larger except along the axis.
Value element_coordinates(Value x, int64_t axis, Value index) {
  index = at_least_1d(only_index(index));
  require(index.rank() == x.rank(), "Index tensor must have the same number of dimensions as input tensor");
  for (const int64_t i : other_axes(x.rank(), {axis})) {
    require(index.size(i) <= x.size(i),
            "Size does not match at dimension {} expected index {} to be no larger than "
            "self {} apart from dimension {}",
            i, index.dims(), x.dims(), axis);
  }
  return coordinates_along(checked_index(index, x.size(axis), ErrorKind::kRuntime), axis);
}

Value gather_elements(Value x, int64_t dim, Value index, Unused /*sparse_grad*/) {
  const int64_t axis = wrap_axis(dim, x.rank());
  if (index.numel() == 0) return full(0, {x.dtype(), index.dims()});
  x = at_least_1d(x);
  return reshape(gather(x, element_coordinates(x, axis, index), range(0, x.rank())), index.dims());
}
LOWER_AS("gather", gather_elements, Strides::kContiguous, Overlap::kRefusedWithAll);

Writer element_writer(Value x, int64_t dim, Value index, Value source) {
  const int64_t axis = wrap_axis(dim, x.rank());
  require(source.weak() || source.dtype() == x.dtype(), "Expected self.dtype to be equal to src.dtype");
  if (index.numel() == 0)
    return [](Value into, Value /*updates*/, const Combiner& /*combine*/) { return into; };
  const Value at = element_coordinates(at_least_1d(x), axis, index);
  const Dims used = at_least_1d(index).dims();
  require(source.weak() || std::ranges::equal(used, at_least_1d(source).dims(), std::less_equal()),
          "Expected index {} to have the same number of dimensions as src {}, and to be no larger",
          index.dims(), source.dims());
  return [=](Value into, Value updates, const Combiner& combine) {
    if (!updates.weak())
      updates = slice(at_least_1d(updates), Dims(used.size(), 0), used, Dims(used.size(), 1));
    return reshape(scatter(at_least_1d(into), at, range(0, std::ssize(used)), updates, combine), into.dims());
  };
}

Value scatter_elements(Value x, int64_t dim, Value index, Element source) {
  return element_writer(x, dim, index, source)(x, source, replace);
}
LOWER_AS("scatter", scatter_elements, Strides::kContiguous, Overlap::kRefusedWithOthers);

Value scatter_combining(Value x, int64_t dim, Value index, Element source, const std::string& reduction) {
  require(reduction == "add" || reduction == "multiply", "reduce argument must be either add or multiply.");
  return write_reduced(element_writer(x, dim, index, source), x, source, reduction == "add" ? "sum" : "prod",
                       true);
}
LOWER_AS("scatter", scatter_combining, Strides::kContiguous, Overlap::kRefusedWithOthers);

Value scatter_add(Value x, int64_t dim, AsIs index, Value source) {
  return element_writer(x, dim, index, source)(x, source, std::plus());
}
LOWER(scatter_add, Promote::kSame, Strides::kContiguous, Overlap::kRefusedWithOthers);

Value scatter_reduce(Value x, int64_t dim, AsIs index, Value source, const std::string& reduction,
                     bool include_self) {
  return write_reduced(element_writer(x, dim, index, source), x, source, reduction, include_self);
}
LOWER(scatter_reduce, Promote::kSame, Strides::kContiguous, Overlap::kRefusedWithOthers);

}  // namespace
}  // namespace lazuli::lower
