// Where an array's elements lie in a larger one. The rest of that is padding, and may hold anything.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "hlo/type.h"

namespace lazuli::tape {

struct Factor {
  int64_t size;
  int64_t capacity;  // More than the size only if that varies.
  bool varies = false;

  bool operator==(const Factor&) const = default;
};

// An axis as a product, the major factor first. Flattening [batch, length] gives one with padding after each
// sequence. No factor is 1, and no two fixed ones are neighbours.
using Form = std::vector<Factor>;

void append(Form& form, const Factor& factor);
Form fixed_form(int64_t size);
int64_t size_of(const Form& form);
int64_t capacity_of(const Form& form);
bool varies(const Form& form);

// Of each axis.
using Padding = std::vector<Form>;
using PaddingRef = std::shared_ptr<const Padding>;

hlo::Dims capacities(const Padding& padding);

// Null if every capacity is the size.
PaddingRef unless_empty(Padding padding);

// Of the larger array. Null stands for no padding, here and below.
hlo::Type padded_type(const hlo::Type& type, const PaddingRef& padding);

// Whether each element lies in the same place.
bool lie_alike(const PaddingRef& first, const PaddingRef& second);

// The sizes that a user has said an axis may have. Without any, or beyond them, the usual buckets serve.
struct Buckets {
  int64_t axis;
  hlo::Dims sizes;       // Ascending.
  int64_t largest = -1;  // That the axis will ever be, if known.
};

}  // namespace lazuli::tape
