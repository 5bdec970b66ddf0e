// A large array as the elementwise formula that makes it from small arrays and the function's parameters, so
// that a loop can compute one part of it at a time. XLA would make all of it before the loop.
#pragma once

#include <cstdint>

#include "hlo/builder.h"

namespace lazuli::hlo {

class Formula {
 public:
  // Arrays of `fewest_elements` or more count as large. If x has no such formula, it is its own ingredient.
  Formula(Value x, int64_t fewest_elements);

  // In any builder, once the ingredients have been replaced by that one's values. `starts` are int32, and may
  // be undefined for 0.
  Value part(const Values& starts, const Dims& sizes) const;

  Values ingredients;

 private:
  bool take_apart(Value x, int64_t fewest_elements, int64_t& steps_left);
  Value part_of(Value x, const Values& starts, const Dims& sizes) const;

  Value whole_;
  Values originals_;  // Of the ingredients.
};

}  // namespace lazuli::hlo
