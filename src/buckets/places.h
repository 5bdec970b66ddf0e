// StableHLO that finds its way in padded axes.
#pragma once

#include <functional>

#include "hlo/builder.h"
#include "tape/padding.h"

namespace lazuli::buckets {

using tape::Form;
using tape::Padding;

// What varies reaches a program as scalars.
class Sizes {
 public:
  // It is told a word, and gives the scalar that will hold it.
  explicit Sizes(std::function<hlo::Value(int64_t word)> scalar_for) : scalar_for_(std::move(scalar_for)) {}

  hlo::Value number(int64_t word, hlo::DType dtype) const;

  // A constant unless it varies.
  hlo::Value of(const Form& form, hlo::DType dtype = hlo::DType::kInt32) const;

 private:
  std::function<hlo::Value(int64_t word)> scalar_for_;
};

// A form of the same size and capacity with all its padding at the end, if this one has not.
Form in_order(const Form& form);

// Vectors with an element for each place. True positions in the padding are anything.
hlo::Value is_real(const Sizes& sizes, const Form& form);
hlo::Value true_positions(const Sizes& sizes, const Form& form, hlo::DType dtype);

hlo::Value places_of(const Sizes& sizes, const Form& form, hlo::Value positions);

// Crops the axis, or adds to its end.
hlo::Value with_length(hlo::Value x, int64_t axis, int64_t length);

// The same elements, in other forms of one axis, or of any shape.
hlo::Value reformed(const Sizes& sizes, hlo::Value x, int64_t axis, const Form& from, const Form& to);
hlo::Value reshaped(const Sizes& sizes, hlo::Value x, const Padding& from, const Padding& to);

}  // namespace lazuli::buckets
