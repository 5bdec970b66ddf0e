// Attention without dropout as one node of a sketch, so that the padded one may be blocked, or the back
// end's.
#pragma once

#include <functional>

#include "hlo/rewrites.h"

namespace lazuli::lower {

// `attend` gives the result, and two arrays with a number for each query.
hlo::Values sketch_attention(const hlo::AttentionOperands& operands,
                             const std::function<hlo::Values(const hlo::AttentionOperands&)>& attend);

// `rows` are the gradients of the result and of the logsumexp, and then those two. Both this and `gradients`
// give those of the query, key and value, and an undefined one for the mask.
hlo::Values sketch_attention_gradient(
    const hlo::AttentionOperands& operands, const hlo::Values& rows,
    const std::function<hlo::Values(const hlo::AttentionOperands&, const hlo::Values& rows)>& gradients);

}  // namespace lazuli::lower
