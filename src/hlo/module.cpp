#include "hlo/module.h"

#include <algorithm>
#include <utility>

#include "hlo/elementwise.h"
#include "hlo/host_memory.h"
#include "hlo/printer.h"
#include "hlo/rewrites.h"

namespace lazuli::hlo {
namespace {

thread_local Module* current_module = nullptr;

}  // namespace

Module::Module(Target target, int64_t partitions, bool is_for_reading)
    : outer_(std::exchange(current_module, this)),
      target_(std::move(target)),
      partitions_(partitions),
      is_for_reading_(is_for_reading) {
  if (partitions > 1 && !is_for_reading) declarations_ = Mesh{kEmptyMesh}.declaration();
}

Module::~Module() { current_module = outer_; }

Module* Module::if_any() { return current_module; }

Module& Module::current() {
  if (current_module == nullptr) fail("no StableHLO module is being built");
  return *current_module;
}

Dims Module::partitions_of(const Dims& devices) const {
  return partition_of_device_.empty() ? devices : pick(partition_of_device_, devices);
}

Dims Module::order_of_shardings() const {
  std::vector<Dims> tiles(partitions_);
  for (const Sharding& sharding : shardings_) {
    for (int64_t device = 0; device < partitions_; ++device)
      tiles[device] = join(std::move(tiles[device]), sharding.tile_of(device));
  }
  Dims order = range(0, partitions_);
  std::ranges::stable_sort(order, {}, [&](int64_t device) -> const Dims& { return tiles[device]; });
  return order;
}

MeshAxes Module::in_mesh(const Sharding& sharding) {
  const auto is_alike = [&](const Sharding& other) {
    return other.tiles() == sharding.tiles() && other.devices() == sharding.devices();
  };
  if (std::ranges::none_of(shardings_, is_alike)) shardings_.push_back(sharding);
  return partition_of_device_.empty()
             ? partitions_in_mesh(sharding)
             : partitions_in_mesh({sharding.tiles(), partitions_of(sharding.devices())});
}

MeshAxes Module::partitions_in_mesh(const Sharding& sharding) {
  for (const Mesh& mesh : meshes_) {
    if (auto axes = mesh.axes_of(sharding)) return {mesh, *std::move(axes)};
  }
  const Mesh& mesh = meshes_.emplace_back(Mesh::suited_to(sharding, fmt::format("mesh{}", meshes_.size())));
  declarations_ += mesh.declaration();
  auto axes = mesh.axes_of(sharding);
  if (!axes) fail("the sharding {} fits no mesh", sharding.text());
  return {mesh, *std::move(axes)};
}

bool Module::has_permuted_mesh() const {
  return std::ranges::any_of(meshes_, [](const Mesh& mesh) { return !std::ranges::is_sorted(mesh.devices); });
}

bool moves_as_integers(DType dtype) {
  return dtype == DType::kBFloat16 && target().needs.bfloat16_moves_as_integers;
}

Values Module::call(const Hash& key, const Values& arguments, const Body& body) {
  // In a manual region the same function has other collectives, and no annotations.
  Hasher hasher;
  for (const Value argument : arguments) hasher.add(static_cast<uint64_t>(argument.is_on_host()));
  const Hash form = hasher.add(key).add(static_cast<uint64_t>(is_on_each_device)).finish();
  if (!functions_.contains(form)) {
    Builder builder;
    for (const Value argument : arguments) builder.parameter(argument.type());
    Values results = body(placed_as(builder.parameters(), arguments));
    if (!builder.faults().empty()) results.push_back(fault_code(builder.faults()));
    Function function{fmt::format("function{}", functions_.size()), types_of(results), builder.faults()};
    for (const Value result : results) function.is_on_host.push_back(result.is_on_host());
    declarations_ += print_function(function.name, builder, results);
    functions_.emplace(form, std::move(function));
  }
  const Function& function = functions_.at(form);
  Values results = results_of(Builder::current().add(
      {"func.call", arguments, function.result_types, fmt::format("callee = @{}", function.name)}));
  for (size_t i = 0; i < results.size(); ++i) results[i] = results[i].on_host(function.is_on_host[i]);
  if (!function.faults.empty()) {
    adopt_faults(function.faults, results.back());
    results.pop_back();
  }
  return results;
}

void Module::locate(std::string location) {
  Builder::current().location = location.empty() ? 0 : locations_.size();
  if (!location.empty()) locations_.push_back(std::move(location));
}

void Module::declare(const std::string& functions) {
  if (!declared_.insert(Hasher().add(functions).finish()).second) return;
  declarations_ += functions;
  hlo::rewrites().note_foreign_functions();
}

Value fault_code(const std::vector<Fault>& faults) {
  Value code = constant(int64_t{0}, DType::kInt32);
  for (size_t i = faults.size(); i > 0; --i) code = select(faults[i - 1].happened, i, code);
  return code;
}

void adopt_faults(const std::vector<Fault>& faults, Value code) {
  for (size_t i = 0; i < faults.size(); ++i)
    Builder::current().faults().push_back({code == i + 1, faults[i].kind, faults[i].message});
}

}  // namespace lazuli::hlo
