#include "hlo/partitioning.h"

#include <algorithm>
#include <map>
#include <utility>

#include "hlo/device_collective.h"
#include "hlo/host_memory.h"
#include "hlo/module.h"
#include "hlo/printer.h"
#include "hlo/rewrites.h"
#include "hlo/shape.h"
#include "hlo/structured.h"

namespace lazuli::hlo {
namespace {

Value pad_to(Value x, const Dims& dims) {
  Dims extra = dims;
  for (int64_t i = 0; i < x.rank(); ++i) extra[i] -= x.size(i);
  return pad(x, 0, Dims(x.rank(), 0), extra);
}

Value crop_to(Value x, const Dims& dims) { return slice(x, Dims(x.rank(), 0), dims, Dims(x.rank(), 1)); }

Value stacked(Value x, const Type& type) {
  return is_stacked(x, type) ? x : broadcast_to(x, join({Module::current().partitions()}, type.dims));
}

MeshAxes stack_in_mesh(int64_t rank) {
  const int64_t count = Module::current().partitions();
  return Module::current().partitions_in_mesh({join({count}, Dims(rank, 1)), range(0, count)});
}

std::string readable_attribute(const Sharding& sharding) {
  return "mhlo.sharding = " + quoted(sharding.text());
}

Value readable_call(std::string_view target, Value x, const Dims& dims, const Sharding& sharding) {
  return emit("stablehlo.custom_call", {x}, {x.dtype(), dims},
              fmt::format("call_target_name = \"{}\", {}", target, readable_attribute(sharding)));
}

// With every axis of the mesh manual, so that the partitioner keeps out.
Node manual_computation(const std::vector<MeshAxes>& in, const std::vector<MeshAxes>& out) {
  const auto shardings = [](const std::vector<MeshAxes>& all) {
    std::vector<std::string> each(all.size());
    std::ranges::transform(all, each.begin(), &MeshAxes::text);
    return fmt::format("#sdy.sharding_per_value<[{}]>", fmt::join(each, ", "));
  };
  return {.op = "sdy.manual_computation",
          .attributes = fmt::format(
              "in_shardings = {}, out_shardings = {}, manual_axes = #sdy<manual_axes{}>", shardings(in),
              shardings(out), axis_set(range(0, std::ssize(in.at(0).mesh.sizes))))};
}

Dims tiles_of(const MeshAxes& written) {
  Dims tiles;
  for (const Dims& axes : written.axes) tiles.push_back(product(pick(written.mesh.sizes, axes)));
  return tiles;
}

// The array of shape `dims`, split as `to`, of which each device holds what it held of x. Nothing travels.
Value regrouped(Value x, const MeshAxes& from, const Dims& dims, const MeshAxes& to, Dims equals = {}) {
  const auto part = [](Dims whole, const MeshAxes& written) {
    std::ranges::transform(whole, tiles_of(written), whole.begin(), std::divides());
    return whole;
  };
  // A computation has one mesh. Between two, each device's part passes for the whole.
  if (from.mesh.name != to.mesh.name) {
    const Dims own = part(x.dims(), from);
    const std::vector<Dims> unsplit(own.size());
    return regrouped(regrouped(x, from, own, {from.mesh, unsplit}), {to.mesh, unsplit}, dims, to,
                     std::move(equals));
  }
  Node node = manual_computation({from}, {to});
  node.operands = {x};
  node.types = {{x.dtype(), dims}};
  node.equals = std::move(equals);
  {
    Builder builder;
    const Value own = builder.parameter({x.dtype(), part(x.dims(), from)});
    node.regions = {print_region(builder, {reshape(own, part(dims, to))}, "sdy.return")};
  }
  return {&Builder::current().add(std::move(node)), 0};
}

// In the body of a loop over manual values, every value is the device's own already.
Value unchanged_in_region(Value x, const Sharding& sharding) {
  require(product(sharding.tiles()) == 1, ErrorKind::kNotImplemented,
          "a manual region cannot begin or end inside another");
  return x;
}

// The devices of each tile.
std::vector<Dims> holders_of(const Sharding& sharding) {
  std::vector<Dims> holders;
  for (auto first = sharding.devices().begin(); first != sharding.devices().end(); first += sharding.copies())
    holders.emplace_back(first, first + sharding.copies());
  return holders;
}

}  // namespace

bool is_partitioned() {
  const Module* const module = Module::if_any();
  return module != nullptr && module->partitions() > 1 && !module->is_for_reading();
}

bool restricts_splits() { return is_partitioned() && !Module::current().is_on_each_device; }

Target::WrongSplits wrong_splits() {
  return restricts_splits() ? target().needs.wrong_splits : Target::WrongSplits{};
}

Value sharded_by_operands(Value x) {
  if (!restricts_splits()) return x;
  constexpr int kForward = 1;
  return emit("sdy.propagation_barrier", {x}, x.type(),
              fmt::format("allowed_direction = {} : i32", kForward));
}

Value keep_whole(Value x, const Dims& axes) {
  if (axes.empty() || !restricts_splits()) return x;
  std::vector<std::string_view> dims(x.rank(), "{?}");
  for (const int64_t axis : axes) dims[axis] = "{}";
  return emit("sdy.sharding_constraint", {x}, x.type(),
              fmt::format("sharding = #sdy.sharding<@{}, [{}]>", kEmptyMesh, fmt::join(dims, ", ")));
}

Type boundary_type(const Type& type, const ShardingRef& sharding) {
  if (!is_split(sharding) || !is_partitioned()) return type;
  return {type.dtype, sharding->is_manual() ? join({Module::current().partitions()}, type.dims)
                                            : sharding->padded_dims(type.dims)};
}

Value from_boundary(Value x, const Type& type, const ShardingRef& sharding) {
  const bool is_padded = is_split(sharding) && !sharding->is_manual() && x.type() != type;
  return is_padded ? crop_to(to_device(x), type.dims) : x;
}

Value to_boundary(Value x, const Type& type, const ShardingRef& sharding) {
  if (x.type() == boundary_type(type, sharding) || !is_split(sharding) || !is_partitioned()) return x;
  x = to_device(x);
  return sharding->is_manual() ? stacked(x, type) : pad_to(x, sharding->padded_dims(type.dims));
}

std::string boundary_attribute(const ShardingRef& sharding) {
  if (sharding && Module::current().is_for_reading()) return readable_attribute(*sharding);
  if (!sharding || !is_partitioned()) return {};
  // To name a real mesh for a replicated value would stop propagation between it and those of another mesh.
  if (!is_split(sharding))
    return "sdy.sharding = #sdy.sharding" +
           MeshAxes{{kEmptyMesh}, std::vector<Dims>(sharding->tiles().size())}.text();
  const MeshAxes written = sharding->is_manual() ? stack_in_mesh(std::ssize(sharding->tiles()))
                                                 : Module::current().in_mesh(*sharding);
  return "sdy.sharding = #sdy.sharding" + written.text();
}

Value constrain(Value x, const Sharding& sharding) {
  if (Module::current().is_for_reading()) return readable_call("Sharding", x, x.dims(), sharding);
  if (!restricts_splits()) return x;
  const Type type{x.dtype(), Dims(x.dims().end() - std::ssize(sharding.tiles()), x.dims().end())};
  if (sharding.is_manual() || is_stacked(x, type)) return stacked(x, type);
  const Value padded = pad_to(x, sharding.padded_dims(x.dims()));
  const Value marked = emit("sdy.sharding_constraint", {padded}, padded.type(),
                            "sharding = #sdy.sharding" + Module::current().in_mesh(sharding).text());
  rewrites().note_sharding(marked, sharding);
  return crop_to(marked, x.dims());
}

void shard_alike(const Values& values) {
  if (!is_partitioned()) return;
  const int64_t group = Module::current().new_group();
  for (const Value value : values)
    Builder::current().add({"sdy.sharding_group", {value}, {}, fmt::format("group_id = {} : i64", group)});
}

Value to_manual(Value x, const Sharding& sharding) {
  const Dims shard = sharding.shard_dims(x.dims());
  const int64_t count = Module::current().partitions();
  if (Module::current().is_for_reading())
    return readable_call("SPMDFullToShardShape", x, shard, *Sharding::manual(x.rank(), count));
  if (!is_partitioned()) return x;
  if (Module::current().is_on_each_device) return unchanged_in_region(x, sharding);
  if (x.numel() == 0) return full(0, {x.dtype(), join({count}, shard)});
  std::vector<Dims> tiles;
  for (const int64_t device : range(0, count)) tiles.push_back(sharding.tile_of(device));
  const MeshAxes written = Module::current().in_mesh(sharding);
  return regrouped(pad_to(x, sharding.padded_dims(x.dims())), written, join({count}, shard),
                   stack_in_mesh(x.rank()), first_equals(tiles));
}

Value from_manual(Value x, const Sharding& sharding, const Dims& dims) {
  if (Module::current().is_for_reading()) return readable_call("SPMDShardToFullShape", x, dims, sharding);
  if (!is_partitioned()) return x;
  if (Module::current().is_on_each_device) return unchanged_in_region(x, sharding);
  if (x.numel() == 0) return full(0, {x.dtype(), dims});
  const Type shard{x.dtype(), sharding.shard_dims(dims)};
  // Of the devices that share a tile, the first speaks for all.
  x = among_devices({.kind = Collective::Kind::kBroadcast, .groups = holders_of(sharding)}, x, shard);
  const MeshAxes written = Module::current().in_mesh(sharding);
  x = regrouped(stacked(x, shard), stack_in_mesh(shard.rank()), sharding.padded_dims(dims), written);
  rewrites().note_sharding(x, sharding);
  return crop_to(x, dims);
}

Dims first_equals(const std::vector<Dims>& keys) {
  std::map<Dims, int64_t> firsts;
  Dims equals;
  for (const Dims& key : keys) equals.push_back(firsts.emplace(key, std::ssize(equals)).first->second);
  return equals;
}

Dims equal_devices(Value x, const Type& type) {
  const int64_t count = Module::current().partitions();
  if (!is_stacked(x, type)) return Dims(count, 0);
  while (x.node().op == "stablehlo.optimization_barrier") x = x.node().operands[x.index()];
  return x.node().equals.empty() ? range(0, count) : x.node().equals;
}

Values on_each_device(const Values& values, const std::vector<Type>& types, const Body& body, Dims equals) {
  const int64_t count = Module::current().partitions();
  Values operands;
  std::vector<MeshAxes> in, out;
  std::vector<Dims> keys(count);
  for (size_t i = 0; i < values.size(); ++i) {
    // What is on the host stays there, unless it must be stacked first.
    operands.push_back(is_stacked(values[i], types[i]) ? values[i] : stacked(to_device(values[i]), types[i]));
    in.push_back(stack_in_mesh(types[i].rank()));
    const Dims same = equal_devices(values[i], types[i]);
    for (int64_t device = 0; device < count; ++device) keys[device].push_back(same[device]);
  }
  std::vector<Fault> faults;
  std::vector<Type> stacks;
  std::vector<bool> is_on_host;
  std::string text;
  {
    Builder builder;
    Values own;
    for (const Type& type : types)
      own.push_back(reshape(builder.parameter({type.dtype, join({1}, type.dims)}), type.dims));
    const bool was_inside = std::exchange(Module::current().is_on_each_device, true);
    Values results = body(placed_as(own, operands));
    Module::current().is_on_each_device = was_inside;
    faults = builder.faults();
    if (!faults.empty()) results.push_back(fault_code(faults));
    for (Value& result : results) {
      stacks.push_back({result.dtype(), join({count}, result.dims())});
      out.push_back(stack_in_mesh(result.rank()));
      is_on_host.push_back(result.is_on_host());
      result = unsqueeze(result, 0);
    }
    text = print_region(builder, results, "sdy.return");
  }
  Node node = manual_computation(in, out);
  node.operands = std::move(operands);
  node.types = std::move(stacks);
  node.regions = {std::move(text)};
  node.equals = equals.empty() ? first_equals(keys) : std::move(equals);
  Values results = results_of(Builder::current().add(std::move(node)));
  for (size_t i = 0; i < results.size(); ++i) results[i] = results[i].on_host(is_on_host[i]);
  if (!faults.empty()) {
    adopt_faults(faults, reduce_max(results.back(), {0}));
    results.pop_back();
  }
  return results;
}

}  // namespace lazuli::hlo
