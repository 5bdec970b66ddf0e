#include "hlo/device_collective.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

#include "hlo/collective_parts.h"
#include "hlo/elementwise.h"
#include "hlo/module.h"
#include "hlo/partitioning.h"
#include "hlo/shape.h"
#include "hlo/structured.h"
#include "hlo/table.h"

namespace lazuli::hlo {
namespace {

using Kind = Collective::Kind;
using Reduction = Collective::Reduction;

// A program names partitions, which need not run on the devices of their own numbers.
Collective among_partitions(Collective collective) {
  for (Dims& group : collective.groups) group = Module::current().partitions_of(group);
  for (Dims& pair : collective.pairs) pair = Module::current().partitions_of(pair);
  return collective;
}

// Builds what one device does with its own array.
class DeviceEmitter {
 public:
  explicit DeviceEmitter(const Collective& collective)
      : collective_(among_partitions(collective)), size_(std::ssize(collective.groups.at(0))) {}

  Value run(Value x) const {
    const Type type = collective_.result_types({x.type()})[0];
    if (x.numel() == 0) return full(0, type);
    if (collective_.kind == Kind::kPermute) return permute(x);
    if (size_ == 1) return reshape(x, type.dims);
    if (collective_.kind == Kind::kAllGather) return all_gather(x);
    if (collective_.kind == Kind::kAllToAll) return all_to_all(x);
    if (collective_.kind == Kind::kBroadcast) return broadcast(x);
    return reduced(x, collective_.reduction);
  }

 private:
  Value reduced(Value x, Reduction reduction) const {
    if (x.dtype() == DType::kBool)
      return convert(reduced(convert(x, DType::kUInt8), on_zeros_and_ones(reduction)), DType::kBool);
    const bool scatters = collective_.kind == Kind::kReduceScatter;
    if (is_reduced_on_arrival(reduction, x.dtype()))
      return reduce_rows(reduction, scatters ? all_to_all(x) : all_gather(x));
    const Value result = scatters ? reduce_scatter(x, reduction) : all_reduce(x, reduction);
    const bool may_drop_nan =
        is_float(x.dtype()) && (reduction == Reduction::kMin || reduction == Reduction::kMax);
    return may_drop_nan
               ? select(reduced(is_nan(x), Reduction::kOr), std::numeric_limits<double>::quiet_NaN(), result)
               : result;
  }

  Value all_reduce(Value x, Reduction reduction) const {
    return in_groups("stablehlo.all_reduce", x, x.dims(), "use_global_device_ids", reduction);
  }

  Value reduce_scatter(Value parts, Reduction reduction) const {
    const Dims dims(parts.dims().begin() + 1, parts.dims().end());
    return reshape(in_groups("stablehlo.reduce_scatter", parts, join({1}, dims),
                             "use_global_device_ids, scatter_dimension = 0 : i64", reduction),
                   dims);
  }

  Value all_gather(Value x) const {
    return in_groups("stablehlo.all_gather", unsqueeze(x, 0), join({size_}, x.dims()),
                     "use_global_device_ids, all_gather_dim = 0 : i64");
  }

  Value all_to_all(Value parts) const {
    return in_groups(
        "stablehlo.all_to_all", parts, parts.dims(),
        fmt::format("split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = {} : i64", size_));
  }

  Value permute(Value x) const {
    if (collective_.pairs.empty()) return full(0, x.type());
    if (Module::current().partitions() == 1) return x;
    return exchange("stablehlo.collective_permute", x, x.dims(),
                    table_attribute("source_target_pairs", collective_.pairs), {});
  }

  // A sum of the root's bits and the others' zeros, which keeps -0 and NaNs' payloads.
  Value broadcast(Value x) const {
    const DType dtype = x.dtype();
    if (dtype == DType::kBool) return convert(broadcast(convert(x, DType::kUInt8)), dtype);
    if (is_complex(dtype)) {
      const Value real_part = broadcast(real(x));
      return make_complex(real_part, broadcast(imag(x)));
    }
    std::vector<uint32_t> are_roots(Module::current().partitions());
    for (const Dims& group : collective_.groups) are_roots.at(group.at(collective_.root)) = 1;
    const Value partition = convert(emit("stablehlo.partition_id", {}, {DType::kUInt32, {}}), DType::kInt32);
    const Value is_root =
        reshape(dynamic_slice(convert(table(are_roots), DType::kInt32), {partition}, {1}), {}) == 1;
    const bool has_bits = is_float(dtype) && (dtype != DType::kFloat64 || target().has.float64);
    const Value addend = has_bits ? bitcast(x, unsigned_dtype(byte_width(dtype))) : x;
    return bitcast(all_reduce(select(is_root, addend, 0), Reduction::kSum), dtype);
  }

  Value in_groups(std::string_view op, Value x, const Dims& dims, const std::string& attributes,
                  std::optional<Reduction> reduction = {}) const {
    return exchange(op, x, dims, attributes + ", " + table_attribute("replica_groups", collective_.groups),
                    reduction);
  }

  // A channel makes it a collective among partitions, and not among replicas.
  static Value exchange(std::string_view op, Value x, const Dims& dims, const std::string& attributes,
                        std::optional<Reduction> reduction) {
    Node node{op,
              {x},
              {{x.dtype(), dims}},
              fmt::format("{}, channel_handle = #stablehlo.channel_handle<handle = {}, type = 1>", attributes,
                          Module::current().new_group() + 1)};
    if (reduction) node.regions = {combiner(*reduction, x.dtype())};
    return {&Builder::current().add(std::move(node)), 0};
  }

  Collective collective_;
  int64_t size_;
};

// Which devices are equal afterwards, given which were before.
Dims equals_after(const Collective& collective, const Dims& before) {
  std::vector<Dims> keys(before.size());
  for (const Dims& pair : collective.pairs) keys.at(pair.at(1)) = {before.at(pair.at(0))};
  if (collective.kind == Kind::kPermute) return first_equals(keys);
  const bool gives_parts = collective.kind == Kind::kReduceScatter || collective.kind == Kind::kAllToAll;
  std::vector<Dims> contents;
  contents.reserve(collective.groups.size());
  for (const Dims& group : collective.groups) contents.push_back(pick(before, group));
  const Dims equal_groups = first_equals(contents);
  for (size_t i = 0; i < collective.groups.size(); ++i) {
    for (int64_t position = 0; const int64_t device : collective.groups[i])
      keys.at(device) = {equal_groups[i], gives_parts ? position++ : 0};
  }
  return first_equals(keys);
}

bool are_known_to_agree(const std::vector<Dims>& groups, Value x, const Type& type) {
  if (!restricts_splits()) return groups.at(0).size() == 1;
  const Dims equals = equal_devices(x, type);
  return std::ranges::all_of(groups, [&](const Dims& group) {
    return std::ranges::count(pick(equals, group), equals[group[0]]) == std::ssize(group);
  });
}

// In a loop's body, and in a program that is not partitioned, x is the device's own array already.
Value on_own_array(const Collective& collective, Value x, const Type& type,
                   const std::function<Value(Value)>& body) {
  if (!restricts_splits()) return body(x);
  return on_each_device(
      {x}, {type}, [&](const Values& own) { return Values{body(own[0])}; },
      equals_after(collective, equal_devices(x, type)))[0];
}

}  // namespace

Value among_devices(const Collective& collective, Value x, const Type& type) {
  if (collective.kind == Kind::kBroadcast && are_known_to_agree(collective.groups, x, type)) return x;
  return on_own_array(collective, x, type, [&](Value own) { return DeviceEmitter(collective).run(own); });
}

Value agreed_on(const std::vector<Dims>& groups, Value x, const Type& type, const std::string& message) {
  if (are_known_to_agree(groups, x, type)) return x;
  const Collective broadcast{.kind = Kind::kBroadcast, .groups = groups};
  return on_own_array(broadcast, x, type, [&](Value own) {
    const Value first = DeviceEmitter(broadcast).run(own);
    fault_if((own != first) & ((own == own) | (first == first)), ErrorKind::kValue, message);
    return first;
  });
}

}  // namespace lazuli::hlo
