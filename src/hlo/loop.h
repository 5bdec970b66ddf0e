// Loops. Their functions may use no value from outside, so the state also carries what they only read.
#pragma once

#include <functional>

#include "hlo/builder.h"

namespace lazuli::hlo {

// Replaces `state` by `step(state)` while `goes_on(state)`, a 0-d bool, holds.
Values while_loop(const Values& state, const std::function<Value(const Values&)>& goes_on, const Body& step);

// Replaces it `count` times. `round` is a 0-d int32 that counts from 0.
Values for_loop(Value count, Values state, const std::function<Values(Value round, const Values&)>& step);

}  // namespace lazuli::hlo
