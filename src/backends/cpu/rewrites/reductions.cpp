// XLA hands float32 reductions to XNNPACK. That is several times faster than XLA's own tree of partial sums,
// but it adds term after term, and would lose three digits over a million. So we sum in stages of short runs.
#include <algorithm>
#include <limits>
#include <unordered_map>

#include "backends/cpu/rewrites/origins.h"
#include "backends/cpu/rewrites/rewrites.h"
#include "hlo/channels_last.h"
#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "hlo/structured.h"

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

// How many terms are added one after another. A row is summed in many vector lanes, so it may be longer.
constexpr int64_t kLongestRun = 256, kLongestRowRun = 4096;

// Makes two axes of one, the second no longer than `longest`. Pads with zeros only if no good length divides
// it.
Value split_into_runs(Value x, int64_t axis, int64_t longest) {
  constexpr int64_t kShortestRun = 16;
  const int64_t size = x.size(axis);
  int64_t run = longest;
  while (size % run != 0) --run;
  if (run < kShortestRun) run = longest;
  const int64_t runs = (size + run - 1) / run;
  Dims dims = x.dims();
  dims[axis] = run;
  dims.insert(dims.begin() + axis, runs);
  return reshape(pad_axis(x, 0, axis, 0, runs * run - size), dims);
}

// `axes` are sorted. Stages start from 0 and -0 in turn, since XLA would merge two that are alike.
Value sum_in_stages(Value x, Dims axes, double zero) {
  if (axes.empty()) return x;
  Dims dims = x.dims();
  while (axes.size() > 1 && axes[axes.size() - 2] + 1 == axes.back()) {
    dims[axes.back() - 1] *= dims[axes.back()];
    dims.erase(dims.begin() + axes.back());
    axes.pop_back();
  }
  x = reshape(x, dims);
  int64_t axis = axes.back();
  if (const int64_t longest = axis == x.rank() - 1 ? kLongestRowRun : kLongestRun; x.size(axis) > longest) {
    x = split_into_runs(x, axis++, longest);
  } else {
    axes.pop_back();
  }
  return sum_in_stages(hlo::reduce(x, zero, {axis}, std::plus()), axes, -zero);
}

// As in the RMS norm of a few rows, where starting XNNPACK takes longer than the sum.
Value short_sums_of_squares(KernelCalls& kernels, Value x, const Dims& axes) {
  constexpr int64_t kMostElements = int64_t{1} << 16;
  const Node& node = elements_of(x).node();
  if (!kernels.are_on() || is_off(Family::kSumsOfSquares) || axes != Dims{x.rank() - 1} ||
      x.size(-1) < kShortestLoneRow || x.numel() > kMostElements || node.op != "stablehlo.multiply")
    return {};
  const Value root = elements_of(node.operands[0]);
  if (!root.same_as(elements_of(node.operands[1])) || !is_float(root.dtype())) return {};
  return kernels.call(Kernel::kSumsOfSquares, {reshape(root, x.dims())},
                      {{x.dtype(), pick(x.dims(), range(0, axes[0]))}})[0];
}

}  // namespace

Value Rewrites::sum(Value x, const Dims& axes) {
  if (x.dtype() != DType::kFloat32 || x.numel() == 0 || product(pick(x.dims(), axes)) == 1) return {};
  Dims sorted = axes;
  std::ranges::sort(sorted);
  // With the spatial axes gone, the result is the same in either order.
  if (hides_channels_last(x) && std::ranges::includes(sorted, range(2, x.rank()))) {
    return reduce_sum(to_channels_last(x), axes_to_channels_last(axes, x.rank()));
  }
  const Dims kept = pick(x.dims(), other_axes(x.rank(), sorted));
  if (kernels_.suit(x) && !is_off(Family::kColumns) && sorted == range(0, std::ssize(sorted)) &&
      product(kept) >= kNarrowestColumns)
    return kernels_.call(Kernel::kColumnSums,
                         {unwidened(reshape(x, {x.numel() / product(kept), product(kept)}))},
                         {{x.dtype(), kept}})[0];
  if (const Value own = short_sums_of_squares(kernels_, x, sorted); own.defined()) return own;
  return sum_in_stages(x, sorted, 0.0);
}

// XNNPACK would drop NaN from a plain maximum, so it is spelled out.
Value Rewrites::float_extreme(Value x, const Dims& axes, bool is_maximum) {
  return hlo::reduce(x, (is_maximum ? lowest : highest)(x.dtype()), axes, [&](Value a, Value b) {
    return select((is_maximum ? a > b : a < b) | is_nan(a), a, b);
  });
}

// XLA's own is a scalar loop.
Value Rewrites::argmax(Value x, int64_t axis) {
  constexpr int64_t kShortestRow = 1024;
  if (!kernels_.are_on() || is_off(Family::kArgmax) || axis != x.rank() - 1 || x.size(axis) < kShortestRow ||
      x.numel() == 0 || !is_usual_float(x.dtype()))
    return {};
  return kernels_.call(Kernel::kArgmax, {unwidened(x)}, {{DType::kInt64, pick(x.dims(), range(0, axis))}})[0];
}

void Rewrites::note_function(const Builder& builder) {
  LoopGuard::note_function(builder);
  std::unordered_map<const Node*, int64_t> behind;
  for (const Node& node : builder.nodes()) {
    int64_t rank = 0;
    for (const Value operand : node.operands)
      rank = std::max({rank, operand.rank(), behind[&operand.node()]});
    if (node.op == "stablehlo.reduce") {
      highest_reduced_rank_ = std::max(highest_reduced_rank_, rank);
    } else if (node.op != "stablehlo.convolution" && node.op != "stablehlo.dot_general") {
      behind[&node] = rank;
    }
  }
}

// They may reduce anything.
void Rewrites::note_foreign_functions() { highest_reduced_rank_ = std::numeric_limits<int64_t>::max(); }

}  // namespace lazuli::cpu
