#include "tape/padding.h"

#include <algorithm>

namespace lazuli::tape {
namespace {

bool has_room(const Factor& factor) { return factor.capacity > factor.size; }

// A factor that fills its capacity lies as a fixed one does.
Padding as_it_lies(const Padding& padding) {
  Padding plain;
  for (const Form& form : padding) {
    Form& axis = plain.emplace_back();
    for (const Factor& factor : form) append(axis, {factor.size, factor.capacity, has_room(factor)});
    if (std::ranges::count_if(axis, has_room) == 1 && has_room(axis.front()))
      axis = {{size_of(axis), capacity_of(axis), true}};
  }
  return plain;
}

}  // namespace

void append(Form& form, const Factor& factor) {
  if (factor.capacity == 1) return;
  if (factor.varies || form.empty() || form.back().varies) return form.push_back(factor);
  form.back().capacity = form.back().size *= factor.size;
}

Form fixed_form(int64_t size) { return size == 1 ? Form{} : Form{{size, size}}; }

int64_t size_of(const Form& form) {
  int64_t size = 1;
  for (const Factor& factor : form) size *= factor.size;
  return size;
}

int64_t capacity_of(const Form& form) {
  int64_t capacity = 1;
  for (const Factor& factor : form) capacity *= factor.capacity;
  return capacity;
}

bool varies(const Form& form) { return std::ranges::any_of(form, &Factor::varies); }

hlo::Dims capacities(const Padding& padding) {
  hlo::Dims dims;
  for (const Form& form : padding) dims.push_back(capacity_of(form));
  return dims;
}

PaddingRef unless_empty(Padding padding) {
  const auto is_padded = [](const Form& form) { return std::ranges::any_of(form, has_room); };
  return std::ranges::any_of(padding, is_padded) ? std::make_shared<const Padding>(std::move(padding))
                                                 : nullptr;
}

hlo::Type padded_type(const hlo::Type& type, const PaddingRef& padding) {
  return padding ? hlo::Type{type.dtype, capacities(*padding)} : type;
}

bool lie_alike(const PaddingRef& first, const PaddingRef& second) {
  if (!first || !second) return first == second;
  return *first == *second || as_it_lies(*first) == as_it_lies(*second);
}

}  // namespace lazuli::tape
