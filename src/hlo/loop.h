// A loop whose number of rounds depends on the data.
#pragma once

#include <functional>

#include "hlo/builder.h"

namespace lazuli::hlo {

// Replaces `state` by `step(state)` while `goes_on(state)`, a 0-d bool, holds. The two functions may use no
// value from outside, so the state also carries what they only read.
Values while_loop(const Values& state, const std::function<Value(const Values&)>& goes_on, const Body& step);

}  // namespace lazuli::hlo
