// Functions that other families of lowerings build on.
#pragma once

#include "lower/common.h"

namespace lazuli::lower {

Value logaddexp(Value x, Value y);
Value lgamma(Value x);

// x * logarithm, but 0 where x is 0 and the logarithm infinite.
Value times_log(Value x, Value logarithm);

}  // namespace lazuli::lower
