// Looks back from a value to the array that it was made from, so that a kernel can read that one as it lies.
#pragma once

#include <optional>

#include "hlo/builder.h"

namespace lazuli::cpu {

// The earliest value with the same numbers in the same order, in any shape and dtype. With `may_round`, they
// may have been rounded to bfloat16 since.
hlo::Value elements_of(hlo::Value x, bool may_round = false);

// The elements of `source`, as [outer, inner], repeated to [outer, count, inner].
struct Repetition {
  hlo::Value source;
  int64_t outer, count, inner;
};

// If x's elements come from a broadcast of that form.
std::optional<Repetition> repetition_in(hlo::Value x);

}  // namespace lazuli::cpu
