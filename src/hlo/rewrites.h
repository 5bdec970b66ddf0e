// The operations for which a back end may have a form of its own, such as a call of a kernel. A lowering
// offers each such operation here first. An undefined or empty result declines it, and the lowering goes on
// to its plain StableHLO. This class declines them all.
#pragma once

#include <array>
#include <optional>

#include "hlo/builder.h"

namespace lazuli::hlo {

struct Collective;
class Sharding;

// Of a convolution in PyTorch's order of axes. `dtype` is the one that its result is rounded to.
struct ConvolutionGeometry {
  Dims window, stride, padding, dilation;
  int64_t groups;
  DType dtype;

  int64_t rank() const { return std::ssize(window); }

  // How much of the input one window covers.
  int64_t reach(int64_t i) const { return (window[i] - 1) * dilation[i] + 1; }

  Dims output_sizes(Dims sizes) const {
    for (int64_t i = 0; i < rank(); ++i)
      sizes[i] = (sizes[i] + 2 * padding[i] - reach(i) + stride[i]) / stride[i];
    return sizes;
  }
};

// All but the first three values may be undefined.
struct AttentionOperands {
  // [batch, head, position, feature]. Several heads of the query may share one of the key and value.
  Value query, key, value;
  // It broadcasts to [batch, head, query, key]. Floats are added to the scores.
  Value mask;
  // [batch or 1, position]. A query sees the keys of its own segment, from its first key and before its end.
  Value query_segments, key_segments, first_keys, end_keys;
  Value seed, dropout;
  bool is_causal = false;
  double scale = 1;
  std::optional<double> soft_cap;

  // Whether it needs no more than a mask, and the value has the query's features.
  bool is_ordinary() const {
    return !query_segments.defined() && !first_keys.defined() && !seed.defined() && !soft_cap &&
           value.size(3) == query.size(3) && query.numel() > 0 && key.numel() > 0;
  }
};

// A step without AMSGrad or a gradient scale. Only one of `shrink` and `decay` does anything.
struct AdamStep {
  std::array<Values*, 3> state;  // The parameters, means and squares, which are replaced.
  Values grads, counts;
  Value rate, beta1, beta2, eps, shrink, decay;
};

// A X = B, or else X A = B. Only one triangle of A is read, and its diagonal only unless that is all ones.
struct TriangularSystem {
  bool is_lower;
  bool has_unit_diagonal = false;
  bool is_on_left = true;
};

// One lives as long as its module.
class Rewrites {
 public:
  virtual ~Rewrites() = default;

  // A parameter or an annotation has just been added.
  virtual void note_sharding(Value /*x*/, const Sharding& /*sharding*/) {}
  // A function or a region is about to be printed.
  virtual void note_function(const Builder& /*builder*/) {}
  // The module has taken functions that were written elsewhere.
  virtual void note_foreign_functions() {}

  virtual Value sum(Value /*x*/, const Dims& /*axes*/) { return {}; }
  virtual Value float_extreme(Value /*x*/, const Dims& /*axes*/, bool /*is_maximum*/) { return {}; }
  // int64, without that axis.
  virtual Value argmax(Value /*x*/, int64_t /*axis*/) { return {}; }
  virtual Value random_bits(Value /*key*/, const Type& /*type*/) { return {}; }

  // Given the sine or cosine that was just computed, and gives it back.
  virtual Value trigonometric(Value result) { return result; }

  // Likewise for the input of an activation, as its gradient gets it.
  virtual Value saved_input(Value x, Value /*grad*/) { return x; }

  // Likewise for the slice that one round of a loop takes.
  virtual Value moving_slice(Value slice) { return slice; }

  // Likewise for the sum of two tensors.
  virtual Value addition(Value result) { return result; }

  // x with the slices of `source` at int64 positions along an axis. Those out of range are skipped.
  virtual Value replace_slices(Value /*x*/, int64_t /*axis*/, Value /*positions*/, Value /*source*/) {
    return {};
  }

  // Over the last axis of x and the one before the last of y. A bias is for each column.
  virtual Value matmul(Value /*x*/, Value /*y*/, Value /*bias*/) { return {}; }

  // See lower/grouped_matmul.cpp. The bounds are int32: where each group begins, and where the last ends.
  virtual Value grouped_rows(Value /*x*/, Value /*matrices*/, Value /*bounds*/) { return {}; }
  virtual Value grouped_sums(Value /*x*/, Value /*y*/, Value /*bounds*/) { return {}; }

  // Of a matrix and weights (q - 8) * scale + zero. Those are bytes, [panel, row, j], with a panel's column j
  // in the low half and as far beyond its middle in the high. Scales and zeros are [group of rows, column,
  // 2].
  virtual Value int4_matmul(Value /*x*/, Value /*panels*/, Value /*scales_and_zeros*/) { return {}; }

  virtual Value convolution(const ConvolutionGeometry& /*geometry*/, Value /*x*/, Value /*weight*/,
                            Value /*bias*/) {
    return {};
  }
  virtual Value input_gradient(const ConvolutionGeometry& /*geometry*/, Value /*grad*/, Value /*weight*/,
                               const Dims& /*input_sizes*/) {
    return {};
  }
  virtual Value weight_gradient(const ConvolutionGeometry& /*geometry*/, Value /*grad*/, Value /*x*/) {
    return {};
  }

  // The result and the logsumexp, which are 0 and -inf for a query that sees no key; and the gradients of the
  // query, key and value. They may be widened, as the logsumexp always is.
  virtual Values attention(const AttentionOperands& /*operands*/) { return {}; }
  virtual Values attention_gradient(const AttentionOperands& /*operands*/, Value /*grad*/, Value /*result*/,
                                    Value /*logsumexp*/) {
    return {};
  }

  // Over the rows of a matrix: the result, the means and the reciprocals of the deviations; and the
  // gradients of the rows, the weight and the bias.
  virtual Values layer_norm(Value /*rows*/, Value /*weight*/, Value /*bias*/, double /*eps*/) { return {}; }
  virtual Values layer_norm_gradient(Value /*grad*/, Value /*rows*/, Value /*mean*/, Value /*rstd*/,
                                     Value /*weight*/) {
    return {};
  }

  // For each channel, or for each sample and channel: the mean and the variance; and the sums of grad, and of
  // grad times the standardized x.
  virtual Values channel_moments(Value /*x*/, bool /*for_each_sample*/) { return {}; }
  virtual Values channel_gradients(Value /*grad*/, Value /*x*/, Value /*mean*/, Value /*rstd*/) { return {}; }

  // Of stacks of matrices, [count, rows, columns], none of them empty. Each gives what LAPACK's routine does.
  virtual Value trsm(Value /*a*/, Value /*b*/, const TriangularSystem& /*system*/) { return {}; }
  virtual Values potrf(Value /*a*/) { return {}; }  // The lower factor, and `info`.
  virtual Values getrf(Value /*a*/) { return {}; }  // Both factors in one matrix, and the pivots.
  virtual Values geqrf(Value /*a*/) { return {}; }  // R with the reflectors below it, and their `tau`.
  virtual Value orgqr(Value /*reflectors*/, Value /*tau*/) { return {}; }
  virtual Value ormqr(Value /*reflectors*/, Value /*tau*/, Value /*x*/, bool /*is_adjoint*/) { return {}; }
  // The values, and then the vectors if they are wanted: U and Vh for the second. The matrices are finite.
  virtual Values syevd(Value /*a*/, bool /*is_lower*/, bool /*gives_vectors*/) { return {}; }
  virtual Values gesdd(Value /*a*/, bool /*is_full*/, bool /*gives_vectors*/) { return {}; }

  // Whether it has taken the step.
  virtual bool adam(const AdamStep& /*step*/) { return false; }

  // See collective.h.
  virtual Values collective(const Collective& /*collective*/, const Values& /*operands*/) { return {}; }
};

// Those of the module that is being built.
Rewrites& rewrites();

}  // namespace lazuli::hlo
