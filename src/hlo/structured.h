// Operations that combine many elements: reductions, windows, matmuls, indexing, sorting and random bits.
#pragma once

#include <functional>
#include <string>

#include "hlo/builder.h"

namespace lazuli::hlo {

using Combiner = std::function<Value(Value, Value)>;

// `body` gets one accumulator for each input, and then one element of each.
Values reduce(const Values& inputs, const Values& identities, Dims axes, const Body& body);
Value reduce(Value x, Value identity, const Dims& axes, const Combiner& combine);

Value reduce_sum(Value x, const Dims& axes);
Value reduce_max(Value x, const Dims& axes);
Value reduce_min(Value x, const Dims& axes);
Value reduce_any(Value x, const Dims& axes);
Value reduce_all(Value x, const Dims& axes);

// Has the next read raise an error if any element of `bad` turns out true.
void fault_if(Value bad, ErrorKind kind, std::string message);

// One entry for each axis that the window slides over. Lists left empty mean 1, or no padding.
struct Window {
  Dims sizes;
  Dims strides;
  Dims low;
  Dims high;
  Dims dilations;
  Dims input_dilations;
};

Values reduce_window(const Values& inputs, const Values& identities, Window window, const Body& body);
Value reduce_window(Value x, Value identity, const Window& window, const Combiner& combine);

struct DotAxes {
  Dims contracting;
  Dims batch;
};

// The result has the batch axes, then what remains of x, then what remains of y. Operands that were both
// widened from one narrow dtype go in as that, where the target can multiply it.
Value dot_general(Value x, Value y, const DotAxes& x_axes, const DotAxes& y_axes);

// Where an operand keeps what. For the kernel, `batch` is the output feature and `feature` the input feature.
struct ConvolutionAxes {
  int64_t batch;
  int64_t feature;
  Dims spatial;
};

struct Convolution {
  ConvolutionAxes input;
  ConvolutionAxes kernel;
  ConvolutionAxes output;
  Window window;  // Its sizes come from the kernel.
  int64_t feature_groups = 1;
  int64_t batch_groups = 1;
};

Value convolution(Value x, Value kernel, Convolution spec);

// The last axis of `indices` holds coordinates along `axes` of x. The result has the other axes of
// `indices`, then the other axes of x. Coordinates are clamped.
Value gather(Value x, Value indices, const Dims& axes);

// The reverse of gather: `combine(old, update)` goes at each coordinate. Those out of range are skipped.
Value scatter(Value x, Value indices, const Dims& axes, Value updates, const Combiner& combine);

// A stable sort of all the inputs by the first.
Values sort(const Values& inputs, int64_t axis, const Combiner& comes_before);

// The same, where `comes_before` gets two elements of each input in turn.
Values sort_by_all(const Values& inputs, int64_t axis, const Body& comes_before);

// Threefry's output for a 0-d, 64-bit key, as uint32 or uint64.
Value random_bits(Value key, const Type& type);

}  // namespace lazuli::hlo
