// Moves values between the device's memory and the host's. Any op may read a value that is on the host, which
// is then fetched for it, so where a value lies never changes a result.
#pragma once

#include "tape/tape.h"

namespace lazuli::tape {

// Both give a value that is there already as it is.
DatumRef record_offload(Tape& tape, TypedDatum value);
DatumRef record_fetch(Tape& tape, TypedDatum value);

}  // namespace lazuli::tape
