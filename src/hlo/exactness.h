// Keeps floating-point arithmetic as it was written.
//
// XLA's simplifier treats floats much like real numbers, and has no option against that: it turns (a / b) / c
// into a / (b * c), which may overflow, and a / 41 into a * (1 / 41), which is not exact. Each such rewrite
// matches an operation and the forms of its operands. So every node knows which forms XLA may find it to
// have, and an operand that would match goes through select(x == x, x, NaN). That changes no value and,
// unlike a barrier, does not stop fusion.
//
// One inexact rewrite is left: x + 0 becomes x, and so may keep a negative zero.
#pragma once

#include "hlo/builder.h"

namespace lazuli::hlo {

// For the current builder, which is about to add the node.
Forms possible_forms(const Node& node);

// The operands to give this elementwise operation.
Values kept_as_written(std::string_view op, Values operands);

// The operand to give a matmul with a vector, which XLA may turn into a multiplication and a sum.
Value kept_as_factor(Value x);

// The operand to give a sum over axes.
Value kept_as_terms(Value x);

}  // namespace lazuli::hlo
