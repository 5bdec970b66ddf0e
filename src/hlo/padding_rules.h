// The operations of structured.h in a sketch: how each keeps padding out of its results.
#pragma once

#include "hlo/sketching.h"
#include "hlo/structured.h"

namespace lazuli::hlo {

Values sketch_reduce(const Values& inputs, const Values& identities, const Dims& axes, const Body& body);
Value sketch_reduction(Value x, Value identity, const Dims& axes, Value (*reduction)(Value, const Dims&));
Values sketch_reduce_window(const Values& inputs, const Values& identities, const Window& window,
                            const Body& body);
Value sketch_dot(Value x, Value y, const DotAxes& x_axes, const DotAxes& y_axes);
Value sketch_convolution(Value x, Value kernel, const Convolution& spec);
Value sketch_gather(Value x, Value indices, const Dims& axes);
Value sketch_scatter(Value x, Value indices, const Dims& axes, Value updates, const Combiner& combine);
Values sketch_sort(const Values& inputs, int64_t axis, const Body& comes_before);
Value sketch_random_bits(Value key, const Type& type);

}  // namespace lazuli::hlo
