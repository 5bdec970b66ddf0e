#include "backends/cpu/rewrites/few_queries.h"

#include <limits>

#include "backends/cpu/rewrites/origins.h"
#include "hlo/elementwise.h"
#include "hlo/shape.h"

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

constexpr int64_t kMostQueries = 8, kFewestKeyElements = 2048;
constexpr double kHidden = -std::numeric_limits<double>::infinity();

// x before its heads were repeated for the queries that share them.
Value with_shared_heads(Value x) {
  const auto repeated = repetition_in(x);
  if (!repeated || repeated->inner != x.size(2) * x.size(3) || x.size(1) % repeated->count != 0) return x;
  return reshape(repeated->source, {x.size(0), x.size(1) / repeated->count, x.size(2), x.size(3)});
}

// All that hides keys, as floats with an entry for each key. Undefined if nothing does.
Value whole_mask(const AttentionOperands& attention) {
  Value mask = attention.mask;
  const auto hide_unless = [&](Value seen) {
    mask = select(seen, mask.defined() ? mask : constant(0.0, DType::kFloat32), kHidden);
  };
  if (mask.defined() && mask.dtype() == DType::kBool) {
    hide_unless(std::exchange(mask, {}));
  } else if (mask.defined()) {
    mask = convert(mask, DType::kFloat32);
  }
  const Type positions{DType::kInt32, {1, 1, attention.query.size(2), attention.key.size(2)}};
  const auto of_queries = [](Value x) { return reshape(x, {x.size(0), 1, x.size(1), 1}); };
  if (attention.is_causal) hide_unless(iota(positions, 3) <= iota(positions, 2));
  if (attention.first_keys.defined())
    hide_unless((of_queries(attention.first_keys) <= iota(positions, 3)) &
                (iota(positions, 3) < of_queries(attention.end_keys)));
  return mask.defined() ? broadcast_to(mask, join(pick(mask.dims(), {0, 1, 2}), {attention.key.size(2)}))
                        : mask;
}

}  // namespace

Values attention_of_few_queries(KernelCalls& kernels, const AttentionOperands& attention) {
  AttentionOperands without_ranges = attention;
  without_ranges.first_keys = {};
  const Value query = attention.query;
  if (!kernels.are_on() || is_off(Family::kFewQueries) || !without_ranges.is_ordinary() ||
      query.size(2) > kMostQueries || attention.key.numel() < kFewestKeyElements ||
      !is_usual_float(query.dtype()))
    return {};
  Values arrays{with_shared_heads(attention.key), with_shared_heads(attention.value)};
  if (arrays[0].dims() != arrays[1].dims()) arrays = {attention.key, attention.value};
  Values operands{constant(attention.scale, DType::kFloat32), query};
  Dims numbers;
  for (const Value array : arrays) {
    const Dims by_position{0, 2, 1, 3};
    numbers.push_back(array.node().op == "stablehlo.transpose" && array.node().axes == by_position ? 1 : 0);
    operands.push_back(numbers.back() != 0 ? transpose(array, by_position) : array);
  }
  if (const Value mask = whole_mask(attention); mask.defined()) operands.push_back(mask);
  return kernels.call(Kernel::kFewQueriesAttention, operands,
                      {query.type(), {DType::kFloat32, pick(query.dims(), {0, 1, 2})}}, numbers);
}

}  // namespace lazuli::cpu
