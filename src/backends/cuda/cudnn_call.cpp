#include "backends/cuda/cudnn_call.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <numeric>
#include <sstream>

#include "base/protobuf.h"
#include "compile/hlo_proto.h"
#include "hlo/module.h"
#include "hlo/partitioning.h"
#include "hlo/printer.h"
#include "hlo/shape.h"
#include "pjrt/partitioner.h"

namespace lazuli::cuda {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

constexpr std::string_view kUnsplitTarget = "lazuli_cudnn_attention";
constexpr size_t kForwardArrays = 3, kGradientArrays = 6;

std::atomic<bool> is_taught = false;

std::vector<Type> result_types(const CudnnCall& call, const std::vector<Type>& operands) {
  if (call.is_gradient) return {operands.begin(), operands.begin() + kForwardArrays};
  return {operands[0], {DType::kFloat32, pick(operands[0].dims, {0, 1, 2})}};
}

bool has_bias(const CudnnCall& call, size_t operand_count) {
  return operand_count > (call.is_gradient ? kGradientArrays : kForwardArrays);
}

// A GpuBackendConfig as JSON. Arrays are [batch, position, head, feature], and scores [batch, head, query,
// key].
std::string config_of(const CudnnCall& call, Value query, Value key) {
  const auto matmul = [](std::string_view name, int64_t left, int64_t right, int64_t left_heads) {
    return fmt::format(R"("{}_dot_dimension_numbers":{{"lhs_contracting_dimensions":[{}],)"
                       R"("rhs_contracting_dimensions":[{}],"lhs_batch_dimensions":[0,{}],)"
                       R"("rhs_batch_dimensions":[0,2]}})",
                       name, left, right, left_heads);
  };
  const std::vector matmuls =
      call.is_gradient ? std::vector{matmul("bmm1_grad_gemm1", 2, 1, 1), matmul("bmm1_grad_gemm2", 3, 1, 1),
                                     matmul("bmm2_grad_gemm1", 2, 1, 1), matmul("bmm2_grad_gemm2", 3, 3, 2)}
                       : std::vector{matmul("bmm1", 3, 3, 2), matmul("bmm2", 3, 1, 1)};
  return fmt::format(
      R"({{"cudnn_fmha_backend_config":{{"algorithm":{{"math_type":"TENSOR_OP_MATH","workspace_size":0}},)"
      R"("fmha_scale":{},"mask_type":"{}","is_flash_attention":true,"max_seg_per_batch":1,)"
      R"("intermediate_tensor_shape":{{"element_type":"{}","dimensions":[{},{},{},{}],)"
      R"("layout":{{"minor_to_major":[3,2,1,0]}}}},{}}}}})",
      call.scale, call.is_causal ? "CAUSAL" : "NO_MASK", query.dtype() == DType::kFloat16 ? "F16" : "BF16",
      query.size(0), query.size(1), query.size(2), key.size(2), fmt::join(matmuls, ","));
}

// cuDNN reads and writes arrays as a projection leaves them, with the positions before the heads.
Values call_cudnn(const CudnnCall& call, const Values& given) {
  const auto by_position = [&](size_t i) { return transpose(given[i], {0, 2, 1, 3}); };
  const bool is_biased = has_bias(call, given.size());
  Values operands{by_position(0), by_position(1), by_position(2)};
  if (call.is_gradient) operands.insert(operands.end(), {given[3], by_position(4)});
  if (is_biased) operands.push_back(given.back());
  if (call.is_gradient) operands.push_back(by_position(5));

  std::vector<Type> types = result_types(call, types_of(given));
  types.push_back({DType::kUInt8, {0}});  // Scratch space, which XLA resizes.
  std::vector<Dims> operand_layouts, result_layouts;
  for (const Value each : operands) operand_layouts.push_back(row_major_layout(each.rank()));
  for (const Type& each : types)
    result_layouts.push_back(each.rank() == 4 ? Dims{3, 1, 2, 0} : row_major_layout(each.rank()));
  Values results = results_of(Builder::current().add(
      {"stablehlo.custom_call", operands, types,
       fmt::format(
           "call_target_name = \"__cudnn$fmha{}Softmax{}\", api_version = 2 : i32, backend_config = {}, {}",
           is_biased ? "ScaleBias" : "", call.is_gradient ? "Backward" : "",
           quoted(config_of(call, given[0], given[1])),
           layout_attributes(operand_layouts, result_layouts))}));
  results.pop_back();
  return results;
}

// For Shardy: the batch is one factor, the key's heads another, and a query's heads are those times a third.
// Every other axis has a factor of its own, which stays whole.
std::string sharding_rule(const std::vector<Type>& operands, const std::vector<Type>& results) {
  const int64_t batch = operands[0].dims[0], heads = operands[0].dims[1], key_heads = operands[1].dims[1];
  Dims sizes{batch, key_heads};
  const auto name_of = [](int64_t factor) {
    constexpr int64_t kLast = 'z' - 'i';
    return factor <= kLast ? std::string(1, static_cast<char>('i' + factor))
                           : fmt::format("z_{}", factor - kLast);
  };
  const auto new_factor = [&](int64_t size) {
    sizes.push_back(size);
    return name_of(std::ssize(sizes) - 1);
  };
  const std::string group = heads == key_heads ? "" : new_factor(heads / key_heads);
  const auto mapping = [&](const std::vector<Type>& types) {
    std::vector<std::string> arrays;
    for (const auto& [dtype, dims] : types) {
      std::vector<std::string> axes{dims[0] == batch ? "i" : new_factor(1)};
      axes.push_back(dims[1] == key_heads ? "j"
                     : dims[1] != heads   ? new_factor(1)
                     : key_heads == 1     ? group
                                          : "j" + group);
      for (const int64_t size : std::span(dims).subspan(2)) axes.push_back(new_factor(size));
      arrays.push_back(fmt::format("[{}]", fmt::join(axes, ", ")));
    }
    return fmt::format("({})", fmt::join(arrays, ", "));
  };
  const std::string from = mapping(operands), to = mapping(results);
  std::vector<std::string> factors;
  for (const int64_t i : range(0, std::ssize(sizes)))
    factors.push_back(fmt::format("{}={}", name_of(i), sizes[i]));
  return fmt::format("sdy.sharding_rule = #sdy.op_sharding_rule<{}->{} {{{}}}, custom>", from, to,
                     fmt::join(factors, ", "));
}

// The partitioner has chosen how the first result is split. As much of that is kept as divides the batch and
// the key's heads.
pjrt::SplitCall split(const pjrt::WholeCall& whole) {
  CudnnCall call{};
  int64_t devices = 0, scale_bits = 0, dtype = 0;
  std::istringstream(std::string(whole.backend_config)) >> call.is_gradient >> call.is_causal >> scale_bits >>
      dtype >> devices;
  call.scale = std::bit_cast<double>(scale_bits);
  std::vector<Type> operands;
  for (const std::string_view shape : whole.operand_shapes) {
    const Dims dims = compile::dims_of_shape(shape);
    operands.push_back({dims.size() == 3 ? DType::kFloat32 : static_cast<DType>(dtype), dims});
  }
  const ShardingRef chosen = compile::first_sharding(whole.result_sharding, 4, devices);
  const auto sharding_of = [&](const Type& type) {
    Dims tiles(type.rank(), 1);
    for (const int64_t axis : {0, 1})
      tiles[axis] = type.dims[axis] == 1 ? 1 : std::gcd(chosen->tiles()[axis], operands[1].dims[axis]);
    Dims holders = range(0, devices);
    std::ranges::stable_sort(holders, {}, [&](int64_t device) {
      const Dims tile = chosen->tile_of(device);
      return std::pair(tile[0] * tiles[0] / chosen->tiles()[0], tile[1] * tiles[1] / chosen->tiles()[1]);
    });
    return Sharding(tiles, holders);
  };

  pjrt::SplitCall parts;
  Builder builder;
  for (const Type& type : operands) {
    const Sharding sharding = sharding_of(type);
    builder.parameter({type.dtype, sharding.shard_dims(type.dims)});
    parts.operand_shardings.push_back(compile::sharding_proto(sharding));
  }
  std::vector<Sharding> of_results;
  for (const Type& type : result_types(call, operands)) of_results.push_back(sharding_of(type));
  parts.result_sharding = compile::tuple_sharding_proto(of_results);
  parts.module = print_module(builder, call_cudnn(call, Values(builder.parameters())));
  return parts;
}

}  // namespace

Values CudnnCall::operator()(const Values& operands) const {
  if (!restricts_splits()) return call_cudnn(*this, operands);
  const std::vector<Type> types = types_of(operands), results = result_types(*this, types);
  return results_of(Builder::current().add(
      {"stablehlo.custom_call", operands, results,
       fmt::format("call_target_name = \"{}\", backend_config = \"{:d} {:d} {} {} {}\", {}", kUnsplitTarget,
                   is_gradient, is_causal, std::bit_cast<int64_t>(scale), static_cast<int>(types[0].dtype),
                   Module::current().partitions(), sharding_rule(types, results))}));
}

void teach_to_split_cudnn_calls(const pjrt::Plugin& plugin) {
  if (register_partitioner(plugin, kUnsplitTarget, split)) is_taught = true;
}

bool can_split_cudnn_calls() { return is_taught; }

}  // namespace lazuli::cuda
