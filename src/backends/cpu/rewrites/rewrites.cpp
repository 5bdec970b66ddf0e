#include "backends/cpu/rewrites/rewrites.h"
#include "backends/cpu/kernels/pool.h"
#include "backends/cpu/rewrites/origins.h"
#include "hlo/barrier.h"
#include "hlo/channels_last.h"
#include "hlo/collective.h"
#include "hlo/elementwise.h"
#include "hlo/printer.h"

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

bool ends_chain_of_sums(Value x, int length) {
  const Node& node = elements_of(x, /*may_round=*/true).node();
  return length == 0 || (node.op == "stablehlo.add" && std::ranges::any_of(node.operands, [&](Value term) {
                           return ends_chain_of_sums(term, length - 1);
                         }));
}

}  // namespace

void Rewrites::fit_options(pjrt::Options& options) const {
  LoopGuard::fit_options(options);
  // XNNPACK fails at run time beyond six dimensions, and XLA may move a reduction ahead of reshapes.
  constexpr int64_t kHighestXnnpackRank = 6;
  // Devices that run one of its fusions at once race to build it, and its workers hold threads that a
  // collective needs.
  if (highest_reduced_rank_ > kHighestXnnpackRank || is_partitioned_) options.erase(kXnnpackOption);
  // XLA would split each loop over the whole pool, and the devices' threads would then take one another's
  // cores.
  if (is_partitioned_ && Pool::cores_for_each_device() <= 1)
    compile::disable_passes(options, "cpu-parallel-task-assigner");
  // Its matmuls flush subnormals anyway, and these instructions round much faster.
  if (kernels_.multiplies_bfloat16()) allow_bfloat16_instructions(options);
}

void Rewrites::note_sharding(Value x, const Sharding& sharding) { kernels_.note_sharding(x, sharding); }

Value Rewrites::random_bits(Value key, const Type& type) {
  if (!kernels_.are_on() || is_off(Family::kRandomBits) || byte_width(type.dtype) < 4 || type.numel() == 0)
    return {};
  return kernels_.call(Kernel::kRandomBits, {convert(key, DType::kUInt64)}, {type})[0];
}

// XLA calls the C library for each element. Fused into a broadcast, as in rotary positions, it would do so
// for each copy too.
Value Rewrites::trigonometric(Value result) {
  constexpr int64_t kFewestElements = 16;
  const bool is_kept =
      result.dtype() == DType::kFloat32 && result.numel() >= kFewestElements && kernels_.are_on();
  return is_kept || kernels_.suit(result) ? behind_barrier({result})[0] : result;
}

// XLA would share the exponential or the error function between the two passes, and so store it. That takes
// longer than computing it again, and as much memory as the input.
Value Rewrites::saved_input(Value x, Value grad) {
  if (x.dims() != grad.dims() || !kernels_.suit(x)) return x;
  // A barrier keeps the order of the axes that it is given.
  const bool is_last = hides_channels_last(x);
  const Value late =
      behind_barrier({is_last ? to_channels_last(x) : x, is_last ? to_channels_last(grad) : grad})[0];
  return is_last ? from_channels_last(late) : late;
}

// XLA does not vectorize a fusion that has a dynamic slice in it.
Value Rewrites::moving_slice(Value slice) { return behind_barrier({slice})[0]; }

// XLA would add a residual stream up again, from the first layer on, in every loop that reads it. Beside
// matmuls of few rows that shows.
Value Rewrites::addition(Value result) {
  constexpr int kLongestChain = 3, kMostElements = 1 << 18;
  const bool goes_on = kernels_.has_few_rows() && is_float(result.dtype()) && result.rank() > 1 &&
                       result.numel() <= kMostElements && ends_chain_of_sums(result, kLongestChain);
  return goes_on ? behind_barrier({result})[0] : result;
}

// XLA's scatter transposes the whole of x there and back, and widens bfloat16.
Value Rewrites::replace_slices(Value x, int64_t axis, Value positions, Value source) {
  constexpr int64_t kFewestElements = 2048, kShortestSlice = 16;
  if (!kernels_.are_on() || is_off(Family::kReplaceSlices) || x.numel() < kFewestElements ||
      source.numel() == 0 || source.numel() >= x.numel() ||
      product(pick(x.dims(), range(axis + 1, x.rank()))) < kShortestSlice)
    return {};
  return kernels_.call(Kernel::kReplaceSlices, {x, positions, source}, {x.type()}, {axis}, /*in_place=*/1)[0];
}

// The plugin has no transport between processes.
Values Rewrites::collective(const Collective& collective, const Values& operands) {
  std::vector<Type> results = collective.result_types(types_of({operands.begin(), operands.end() - 1}));
  results.push_back(operands.back().type());
  const size_t in_place = collective.kind == Collective::Kind::kAllReduce ? operands.size() - 1 : 0;
  const std::string attributes =
      "has_side_effect = true, " +
      foreign_call_attributes(kCollectiveCallTarget, collective.encode(), operands, results, in_place);
  return results_of(Builder::current().add({"stablehlo.custom_call", operands, results, attributes}));
}

}  // namespace lazuli::cpu
