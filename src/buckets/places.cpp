#include "buckets/places.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "hlo/elementwise.h"
#include "hlo/module.h"
#include "hlo/scalars.h"
#include "hlo/shape.h"
#include "hlo/structured.h"

namespace lazuli::buckets {

using namespace hlo;  // NOLINT(google-build-using-namespace): padding is written in this vocabulary.
using tape::Factor;

namespace {

bool is_in_order(const Form& form) {
  return std::ranges::none_of(form | std::views::drop(1), &Factor::varies);
}

DType dtype_for(const Form& form) { return capacity_of(form) < INT32_MAX ? DType::kInt32 : DType::kInt64; }

// Reads `numbers` in one mixed radix, and writes the digits in another.
Value in_other_radix(Value numbers, const Values& from, const Values& to) {
  Value total = full(0, numbers.type()), unit = constant(int64_t{1}, numbers.dtype());
  for (size_t i = from.size() - 1; i > 0; --i) {
    total = total + numbers % from[i] * unit;
    numbers = numbers / from[i];
    unit = unit * to[i];
  }
  return total + numbers * unit;
}

// The sizes and the capacities.
std::pair<Values, Values> radices(const Sizes& sizes, const Form& form, DType dtype) {
  std::pair<Values, Values> both;
  for (const Factor& factor : form) {
    both.first.push_back(sizes.of({factor}, dtype));
    both.second.push_back(constant(factor.capacity, dtype));
  }
  return both;
}

Form flattened(const Padding& padding) {
  Form all;
  for (const Form& form : padding) {
    for (const Factor& factor : form) append(all, factor);
  }
  return all;
}

// Takes what both begin with off them, and returns its capacity.
int64_t strip_common(Form& first, Form& second) {
  int64_t capacity = 1;
  while (!first.empty() && !second.empty()) {
    const bool are_fixed = !first[0].varies && !second[0].varies;
    const int64_t common = are_fixed ? std::gcd(first[0].size, second[0].size) : first[0].capacity;
    if (common == 1 || (!are_fixed && first[0] != second[0])) break;
    capacity *= common;
    for (Form* form : {&first, &second}) {
      form->front().size = form->front().capacity /= common;
      if (form->front().capacity == 1) form->erase(form->begin());
    }
  }
  return capacity;
}

}  // namespace

Value Sizes::number(int64_t word, DType dtype) const { return decode_scalar(scalar_for_(word), dtype); }

Value Sizes::of(const Form& form, DType dtype) const {
  return varies(form) ? number(size_of(form), dtype) : constant(size_of(form), dtype);
}

Form in_order(const Form& form) {
  return is_in_order(form) ? form : Form{{size_of(form), capacity_of(form), true}};
}

Value is_real(const Sizes& sizes, const Form& form) {
  const DType dtype = dtype_for(form);
  if (is_in_order(form)) return iota({dtype, {capacity_of(form)}}, 0) < sizes.of(form, dtype);
  Type type{dtype, {}};
  for (const Factor& factor : form) type.dims.push_back(factor.capacity);
  Value all;
  for (int64_t i = 0; i < std::ssize(form); ++i) {
    if (!form[i].varies) continue;
    const Value is_within = iota(type, i) < sizes.of({form[i]}, dtype);
    all = all.defined() ? all & is_within : is_within;
  }
  return flatten(all);
}

Value true_positions(const Sizes& sizes, const Form& form, DType dtype) {
  const Value places = iota({dtype, {capacity_of(form)}}, 0);
  if (is_in_order(form)) return places;
  const auto [real, padded] = radices(sizes, form, dtype);
  return in_other_radix(places, padded, real);
}

Value places_of(const Sizes& sizes, const Form& form, Value positions) {
  if (is_in_order(form)) return positions;
  const auto [real, padded] = radices(sizes, form, positions.dtype());
  return in_other_radix(positions, real, padded);
}

Value with_length(Value x, int64_t axis, int64_t length) {
  return length <= x.size(axis) ? slice_axis(x, axis, 0, length)
                                : pad_axis(x, 0, axis, 0, length - x.size(axis));
}

Value reformed(const Sizes& sizes, Value x, int64_t axis, const Form& from, const Form& to) {
  if (from == to) return x;
  if (is_in_order(from) && is_in_order(to)) return with_length(x, axis, capacity_of(to));
  if (moves_as_integers(x.dtype()))
    return bitcast(reformed(sizes, bitcast(x, DType::kUInt16), axis, from, to), x.dtype());
  const Value places =
      places_of(sizes, from, true_positions(sizes, to, std::max(dtype_for(from), dtype_for(to))));
  return move_axis(gather(x, unsqueeze(places, 1), {axis}), 0, axis);
}

Value reshaped(const Sizes& sizes, Value x, const Padding& from, const Padding& to) {
  Form old = flattened(from), fresh = flattened(to);
  if (old == fresh) return reshape(x, capacities(to));
  const int64_t before = strip_common(old, fresh);
  for (Form* form : {&old, &fresh}) std::ranges::reverse(*form);
  const int64_t after = strip_common(old, fresh);
  for (Form* form : {&old, &fresh}) std::ranges::reverse(*form);
  return reshape(reformed(sizes, reshape(x, {before, capacity_of(old), after}), 1, old, fresh),
                 capacities(to));
}

}  // namespace lazuli::buckets
