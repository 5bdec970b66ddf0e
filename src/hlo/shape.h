// Operations that make or move elements without computing on them. One that would change nothing adds no
// node, and chains of reshapes or transposes fold, so a round trip through a view leaves no trace.
#pragma once

#include "hlo/builder.h"

namespace lazuli::hlo {

Value full(Value element, const Type& type);

// Each element is its own position along `axis`.
Value iota(const Type& type, int64_t axis);

Value reshape(Value x, const Dims& dims);
Value flatten(Value x);
Value unsqueeze(Value x, int64_t axis);

// Axis i of the result is axis permutation[i] of x.
Value transpose(Value x, const Dims& permutation);
Value move_axis(Value x, int64_t from, int64_t to);

// Axis i of x becomes axis axes[i] of the result.
Value broadcast_in_dim(Value x, const Dims& dims, const Dims& axes);
Value broadcast_to(Value x, const Dims& dims);

Value slice(Value x, const Dims& starts, const Dims& limits, const Dims& steps);
Value slice_axis(Value x, int64_t axis, int64_t start, int64_t limit, int64_t step = 1);

// Starts are 0-d integers, and are clamped so that the block fits.
Value dynamic_slice(Value x, const Values& starts, const Dims& sizes);
Value dynamic_update_slice(Value x, Value update, const Values& starts);

// Negative `low` and `high` crop. `interior` goes between neighbours, and is none by default.
Value pad(Value x, Value element, const Dims& low, const Dims& high, Dims interior = {});
Value pad_axis(Value x, Value element, int64_t axis, int64_t low, int64_t high, int64_t interior = 0);

Value concatenate(const Values& parts, int64_t axis);
Value reverse(Value x, const Dims& axes);

}  // namespace lazuli::hlo
