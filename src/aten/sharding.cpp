#include "aten/sharding.h"

#include <utility>

#include "aten/host_tensor.h"
#include "aten/tensor.h"
#include "runtime/runtime.h"
#include "tape/sharding_ops.h"

namespace lazuli::aten {
namespace {

using at::Tensor;
using hlo::ShardingRef;
using runtime::Runtime;
using Recording = runtime::Device::Recording;

runtime::Device& spread_device(const Tensors& tensors) {
  runtime::Device& device = common_device(tensors);
  require(Runtime::get().is_spmd(), "sharding needs SPMD mode; call torch_xla.runtime.use_spmd() first");
  return device;
}

void check_sharding_fits(const hlo::Sharding& sharding, const Tensor& tensor) {
  require(std::ssize(sharding.tiles()) == tensor.dim(), ErrorKind::kValue,
          "the sharding has {} dimensions, but the tensor has the shape {}", sharding.tiles().size(),
          tensor.sizes().vec());
  require(std::ssize(sharding.devices()) == Runtime::get().physical_device_count(), ErrorKind::kValue,
          "the sharding is over {} devices, but there are {}", sharding.devices().size(),
          Runtime::get().physical_device_count());
}

void pass_on(const Tensor& source, const Tensor& fresh, bool only_if_marked) {
  const Runtime* const runtime = Runtime::if_started();
  if (runtime == nullptr || !runtime->is_spmd()) [[likely]] {
    return;
  }
  if (!has_cell(source) || !has_cell(fresh) || source.sizes() != fresh.sizes() ||
      source.device() != fresh.device())
    return;
  const runtime::DeviceCell& from = cell_of(source);
  runtime::DeviceCell& to = cell_of(fresh);
  Recording recording(to.device());
  const ShardingRef sharding = from.sharding_of(recording, view_of(source));
  if (!sharding || sharding->is_manual() || to.contents(recording).datum || !to.is_covered_by(view_of(fresh)))
    return;
  if (from.is_marked(recording, view_of(source)))
    return to.mark_sharding(recording, view_of(fresh), sharding);
  if (!only_if_marked && is_split(sharding)) to.set_sharding(recording, view_of(fresh), sharding);
}

}  // namespace

void mark_sharding(const Tensor& tensor, const ShardingRef& sharding) {
  runtime::Device& device = spread_device({tensor});
  check_sharding_fits(*sharding, tensor);
  Recording recording(device);
  cell_of(tensor).mark_sharding(recording, view_of(tensor), sharding);
}

void clear_sharding(const Tensor& tensor) {
  Recording recording(common_device({tensor}));
  cell_of(tensor).clear_sharding(recording);
}

ShardingRef sharding_of(const Tensor& tensor) {
  Recording recording(common_device({tensor}));
  return cell_of(tensor).sharding_of(recording, view_of(tensor));
}

bool is_marked(const Tensor& tensor) {
  Recording recording(common_device({tensor}));
  return cell_of(tensor).is_marked(recording, view_of(tensor));
}

void pass_on_sharding(const Tensor& source, const Tensor& fresh) {
  pass_on(source, fresh, /*only_if_marked=*/false);
}
void pass_on_mark(const Tensor& source, const Tensor& fresh) {
  pass_on(source, fresh, /*only_if_marked=*/true);
}

Tensors local_shards(const Tensor& tensor) {
  runtime::Device& device = spread_device({tensor});
  const ShardingRef known = sharding_of(tensor);
  tape::TypedDatum value;
  {
    Recording recording(device);
    value = value_of(recording, tensor);
    if (known && !known->is_manual()) value.datum = recording.shard(value, known);
  }
  const auto [parts, sharding] = device.download_shards(value.datum, value.type);
  const hlo::Type type{value.type.dtype, sharding && !sharding->is_manual()
                                             ? sharding->shard_dims(value.type.dims)
                                             : value.type.dims};
  Tensors shards;
  for (const runtime::Rows& part : parts) shards.push_back(borrow(value.datum, part, type).clone());
  return shards;
}

void load_local_shards(const Tensor& tensor, const Tensors& shards) {
  runtime::Device& device = spread_device({tensor});
  const ShardingRef sharding = sharding_of(tensor);
  const hlo::Type type = view_of(tensor).type();
  const hlo::Dims dims = sharding && !sharding->is_manual() ? sharding->shard_dims(type.dims) : type.dims;
  require(std::ssize(shards) == Runtime::get().own_device_count(), ErrorKind::kValue,
          "expected one shard for each of the {} devices, but got {}", Runtime::get().own_device_count(),
          shards.size());
  std::vector<runtime::Rows> parts;
  for (const Tensor& shard : shards) {
    require(shard.sizes() == dims && shard.scalar_type() == tensor.scalar_type(), ErrorKind::kValue,
            "expected shards of {} {}, padding included, but got {} {}", type.dtype, dims,
            to_hlo(shard.scalar_type()), shard.sizes().vec());
    const auto dense =
        std::make_shared<const Tensor>(shard.detach().cpu().resolve_conj().resolve_neg().contiguous());
    parts.emplace_back(dense, dense->const_data_ptr());
  }
  auto datum = std::make_shared<tape::Datum>(tape::Datum{.sharding = sharding});
  Recording recording(device);
  runtime::place_shards(*datum, parts, type, recording.fleet());
  cell_of(tensor).write(recording, view_of(tensor), std::move(datum));
}

Tensors shard_as(const Tensor& first, const Tensor& second) {
  runtime::Device& device = spread_device({first, second});
  require(first.sizes() == second.sizes(), ErrorKind::kValue,
          "shard_as: expected tensors of one shape, but got {} and {}", first.sizes().vec(),
          second.sizes().vec());
  Recording recording(device);
  const auto values = values_of(recording, {first, second});
  const auto alike = record_shard_alike(recording.tape(), values[0], values[1]);
  return {tensor_of(device, recording, {alike[0], values[0].type}),
          tensor_of(device, recording, {alike[1], values[1].type})};
}

Tensor to_manual(const Tensor& tensor, const ShardingRef& sharding) {
  runtime::Device& device = spread_device({tensor});
  check_sharding_fits(*sharding, tensor);
  Recording recording(device);
  const tape::TypedDatum whole = value_of(recording, tensor);
  return tensor_of(device, recording,
                   {record_to_manual(recording.tape(), whole, sharding),
                    {whole.type.dtype, sharding->shard_dims(whole.type.dims)}});
}

Tensor from_manual(const Tensor& tensor, const ShardingRef& sharding, const hlo::Dims& dims) {
  runtime::Device& device = spread_device({tensor});
  check_sharding_fits(*sharding, tensor);
  require(std::ssize(dims) == tensor.dim() && tensor.sizes() == sharding->shard_dims(dims), ErrorKind::kValue,
          "shards of shape {} in {} tiles do not make up the shape {}", tensor.sizes().vec(),
          sharding->tiles(), dims);
  Recording recording(device);
  const tape::TypedDatum part = value_of(recording, tensor);
  return tensor_of(device, recording,
                   {record_from_manual(recording.tape(), part, sharding, dims), {part.type.dtype, dims}});
}

}  // namespace lazuli::aten
