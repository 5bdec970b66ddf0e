// The operations of hlo/shape.h that move elements along an axis, for padded axes. A start is a 0-d integer,
// and the operation is the plain one where that is a constant.
#pragma once

#include "buckets/places.h"

namespace lazuli::buckets {

// One axis of an operand and of the result.
struct AxisForms {
  int64_t axis;
  const Form& from;
  const Form& to;
};

hlo::Value padded_slice(const Sizes& sizes, hlo::Value x, const AxisForms& forms, hlo::Value start,
                        int64_t step);
hlo::Value padded_pad(const Sizes& sizes, hlo::Value x, const AxisForms& forms, hlo::Value element,
                      hlo::Value low, int64_t interior);
hlo::Value padded_reverse(const Sizes& sizes, hlo::Value x, int64_t axis, const Form& form);
hlo::Value padded_concatenate(const Sizes& sizes, hlo::Values parts, int64_t axis,
                              const std::vector<Form>& from, const Form& to);

// As XLA clamps the start of a dynamic slice.
hlo::Value clamped_start(const Sizes& sizes, hlo::Value start, const Form& whole, const Form& part);

// `parts` are the axes along which the update is shorter: from the array to the update.
hlo::Value padded_update(const Sizes& sizes, hlo::Value x, hlo::Value update, hlo::Values starts,
                         const std::vector<AxisForms>& parts);

}  // namespace lazuli::buckets
