#include "buckets/padded_shapes.h"

#include <algorithm>

#include "hlo/elementwise.h"
#include "hlo/shape.h"

namespace lazuli::buckets {

using namespace hlo;  // NOLINT(google-build-using-namespace): padding is written in this vocabulary.

namespace {

std::optional<int64_t> known(Value number) {
  const auto& constant = number.node().constant;
  return constant ? std::optional(std::get<int64_t>(*constant)) : std::nullopt;
}

Values starts_along(Value x, int64_t axis, Value start) {
  Values starts(x.rank(), constant(int64_t{0}, start.dtype()));
  starts[axis] = start;
  return starts;
}

// The caller sees to it that the run fits.
Value run_from(Value x, int64_t axis, Value start, int64_t length) {
  Dims dims = x.dims();
  dims[axis] = length;
  return dynamic_slice(x, starts_along(x, axis, start), dims);
}

Value put_in_order(const Sizes& sizes, Value x, int64_t axis, const Form& form) {
  return reformed(sizes, x, axis, form, in_order(form));
}

Value taken_out_of_order(const Sizes& sizes, Value x, int64_t axis, const Form& form) {
  return reformed(sizes, x, axis, in_order(form), form);
}

}  // namespace

Value padded_slice(const Sizes& sizes, Value x, const AxisForms& forms, Value start, int64_t step) {
  const auto& [axis, from, to] = forms;
  const int64_t reach = (capacity_of(to) - 1) * step + 1;
  x = put_in_order(sizes, x, axis, from);
  const std::optional<int64_t> first = known(start);
  if (first) {
    x = with_length(x, axis, std::max(x.size(axis), *first + reach));
  } else {
    x = run_from(varies(to) ? with_length(x, axis, x.size(axis) + reach) : x, axis, start, reach);
  }
  return taken_out_of_order(sizes, slice_axis(x, axis, first.value_or(0), first.value_or(0) + reach, step),
                            axis, to);
}

Value padded_pad(const Sizes& sizes, Value x, const AxisForms& forms, Value element, Value low,
                 int64_t interior) {
  const auto& [axis, from, to] = forms;
  const int64_t length = capacity_of(to);
  x = put_in_order(sizes, x, axis, from);
  if (varies(from))
    x = select(broadcast_in_dim(is_real(sizes, in_order(from)), x.dims(), {axis}), x, element);
  const int64_t spread = x.size(axis) + std::max<int64_t>(x.size(axis) - 1, 0) * interior;
  if (const std::optional<int64_t> before = known(low)) {
    x = pad_axis(x, element, axis, *before, length - *before - spread, interior);
  } else {
    x = run_from(pad_axis(x, element, axis, length, length, interior), axis, length - low, length);
  }
  return taken_out_of_order(sizes, x, axis, to);
}

Value padded_reverse(const Sizes& sizes, Value x, int64_t axis, const Form& form) {
  if (!varies(form)) return reverse(x, {axis});
  const Form ordered = in_order(form);
  x = reverse(put_in_order(sizes, x, axis, form), {axis});
  return padded_slice(sizes, x, {axis, ordered, form}, capacity_of(form) - sizes.of(form), 1);
}

// Each part overwrites the padding of the one before. With a cache for the first, that happens in place.
Value padded_concatenate(const Sizes& sizes, Values parts, int64_t axis, const std::vector<Form>& from,
                         const Form& to) {
  int64_t spare = 0;
  const size_t last_in_place =
      std::min<size_t>(std::ranges::find_if(from, tape::varies) - from.begin(), from.size() - 1);
  Value end = constant(int64_t{0}, DType::kInt32);
  Values starts;
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i] = put_in_order(sizes, parts[i], axis, from[i]);
    if (i > last_in_place && varies(from[i])) spare = std::max(spare, parts[i].size(axis));
    starts.push_back(end);
    if (last_in_place + 1 < parts.size() && i + 1 < parts.size()) end = end + sizes.of(from[i]);
  }
  Value all = concatenate({parts.begin(), parts.begin() + static_cast<int64_t>(last_in_place) + 1}, axis);
  all = with_length(all, axis, capacity_of(to) + spare);
  for (size_t i = last_in_place + 1; i < parts.size(); ++i)
    all = dynamic_update_slice(all, parts[i], starts_along(all, axis, starts[i]));
  return taken_out_of_order(sizes, with_length(all, axis, capacity_of(to)), axis, to);
}

Value clamped_start(const Sizes& sizes, Value start, const Form& whole, const Form& part) {
  const Value room = sizes.of(whole, start.dtype());
  return clamp(start, 0, room - sizes.of(part, start.dtype()));
}

Value padded_update(const Sizes& sizes, Value x, Value update, Values starts,
                    const std::vector<AxisForms>& parts) {
  Value is_written;
  for (const auto& [axis, whole, part] : parts) {
    starts[axis] = clamped_start(sizes, starts[axis], whole, part);
    x = put_in_order(sizes, x, axis, whole);
    update = put_in_order(sizes, update, axis, part);
    if (!varies(part)) continue;
    x = with_length(x, axis, x.size(axis) + update.size(axis));
    const Value along = broadcast_in_dim(is_real(sizes, in_order(part)), update.dims(), {axis});
    is_written = is_written.defined() ? is_written & along : along;
  }
  if (is_written.defined()) update = select(is_written, update, dynamic_slice(x, starts, update.dims()));
  x = dynamic_update_slice(x, update, starts);
  for (const auto& [axis, whole, part] : parts)
    x = taken_out_of_order(sizes, with_length(x, axis, capacity_of(whole)), axis, whole);
  return x;
}

}  // namespace lazuli::buckets
