// Libraries test masks and positions in the middle of a step. Where such a condition follows from a few small
// integers, the host works it out on the side, and the step stays one program.
#pragma once

#include <optional>
#include <span>

#include "runtime/backend.h"
#include "tape/graph.h"

namespace lazuli::runtime {

// Whether it looks at state that was replaced after the latest matmul, as the test that ends a loop does.
// That must launch the round, or a graph would have any number of them. The caller holds the lock, here and
// below.
bool ends_a_round(const tape::Tape& tape, const tape::TypedDatum& condition);

// The pending work behind it, if it is such a condition.
std::optional<tape::Slice> condition_apart(const tape::Tape& tape, const tape::TypedDatum& condition);

// `inputs` are on the host. Null if the replay declines an op.
tape::DatumRef replay_apart(const tape::Slice& slice, std::span<const tape::DatumRef> inputs,
                            const Backend& backend, pjrt::Device& device);

}  // namespace lazuli::runtime
