// The order in which PyTorch picks extremes: NaN beats every number, and of equals the first wins.
#pragma once

#include "lower/common.h"

namespace lazuli::lower {

enum class Extreme : bool { kMin, kMax };

// The body of a reduction over pairs of a value and its position.
Body keep_extreme(Extreme extreme);

// These give the values and their positions, best first.
Values sorted(Value x, int64_t axis, Extreme first);
Values top(Value x, int64_t axis, int64_t count, Extreme first);

// Where each value would go in its row of `sequence`, which is sorted along its last axis. One row serves
// all.
enum class Ties : bool { kBefore, kAfter };
Value insertion_points(Value sequence, Value values, Ties ties);

}  // namespace lazuli::lower
