"""The private functions of torch_xla's extension that programs and libraries call, where Python supplies them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torch_xla import _XLAC
from torch_xla._internal.builder import lowering
from torch_xla._internal.data import host_copies
from torch_xla._internal.device import precision
from torch_xla._internal.device.indices import DeviceLike, index_of
from torch_xla._internal.kernels.cuda import triton_calls
from torch_xla._internal.kernels.tpu import payloads
from torch_xla._internal.replicas import world
from torch_xla._internal.shardings import InvalidSharding, ShardingType
from torch_xla._internal.spmd import manual, marks, shards, tiling


def install() -> None:
    vars(_XLAC).update(_of_the_runtime() | _of_tensors() | _of_shardings())


def _of_the_runtime() -> dict[str, object]:
    return {
        "_get_use_eager_mode": _XLAC.is_eager,
        "_set_use_eager_mode": _XLAC.set_eager,
        "_xla_get_all_devices": lambda: _devices(world.replica().size),
        "_xla_get_default_device": _xla_get_default_device,
        "_xla_get_default_device_ordinal": _XLAC.current_device,
        "_xla_get_devices": _devices,
        "_xla_get_mat_mul_precision": precision.current,
        "_xla_num_devices": _XLAC.device_count,
        "_xla_runtime_is_initialized": lambda: _XLAC.started_device_type() is not None,
        "_xla_set_default_device": _xla_set_default_device,
        "_xla_set_mat_mul_precision": _xla_set_mat_mul_precision,
    }


def _of_tensors() -> dict[str, object]:
    return {
        "_check_tensor_need_materialization": lambda tensors: list(map(_is_pending, tensors)),
        "_get_graph_hash": _get_graph_hash,
        "_get_xla_tensors_hlo_proto": lambda tensors: lowering.module_proto(_XLAC.pending_module(tensors)[0]),
        "_is_placecholder": _XLAC._is_placeholder,  # As torch_xla spells it.
        "_replace_xla_tensor": _replace_xla_tensor,
        "_xla_get_cpu_tensors": lambda tensors: host_copies.to_cpu(list(tensors)),
        "_xla_gpu_custom_call": triton_calls.custom_call,
        "_xla_optimization_barrier_": _XLAC.optimization_barrier,
        "_xla_sync_multi": _xla_sync_multi,
        "_xla_tpu_custom_call": payloads.custom_call,
        "lowering": lowering,
    }


def _of_shardings() -> dict[str, object]:
    return {
        "OpSharding": _op_sharding,
        "_get_local_shard_replica_and_indices": shards.replicas_and_indices,
        "_get_local_shards": shards.local_shards,
        "_get_xla_op_sharding": lambda tensor: _XLAC.sharding_of(tensor),
        "_get_xla_sharding_spec": marks.spec_of,
        "_get_xla_sharding_specs": lambda tensors: [marks.spec_of(tensor) for tensor in tensors],
        "_get_xla_sharding_type": marks.type_of,
        "_global_tensor_from_cpu_shards": shards.from_shards,
        "_load_local_shards": shards.load_shards,
        "_spmd_full_to_shard_shape": _full_to_shard,
        "_spmd_shard_to_full_shape": _shard_to_full,
        "_xla_annotate_custom_sharding": marks.reshard,
        "_xla_clear_sharding": lambda tensor: _XLAC.clear_sharding(tensor),
        "_xla_mark_sharding": marks.mark,
        "_xla_spmd_all_reduce": manual.all_reduce,
        "_xla_spmd_reduce_scatter": manual.reduce_scatter,
    }


def _devices(ranks: int = 1) -> list[str]:
    return [f"xla:{index}" for index in range(ranks * _XLAC.device_count())]


def _xla_set_default_device(device: DeviceLike) -> None:
    _XLAC.set_default_device(index_of(device))


def _xla_set_mat_mul_precision(name: Any) -> None:
    """Takes XLA's spellings too, such as `"HIGHEST"`."""
    precision.choose(name.lower())


def _is_pending(tensor: torch.Tensor) -> bool:
    return _XLAC.has_cell(tensor) and _XLAC.is_pending(tensor)


def _get_graph_hash(tensors: Sequence[torch.Tensor]) -> bytes:
    """Equal for pending work that differs only in its data and in Python's numbers, as one program serves both."""
    function, _ = _XLAC.capture([], tensors, 0, _XLAC.tape_position())
    return bytes.fromhex(function.key)


def _replace_xla_tensor(destination: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Gives the first tensor the second's shape, dtype and values, outside autograd, and returns it."""
    if not _XLAC.has_cell(destination) or not _XLAC.has_cell(source):
        raise RuntimeError(
            f"_replace_xla_tensor: expected xla tensors, but got ones on {destination.device} and {source.device}"
        )
    destination.data = source.detach().clone()
    return destination


def _xla_sync_multi(
    tensors: Sequence[torch.Tensor],
    devices: Sequence[str] = (),
    wait: bool = True,
    sync_xla_data: bool = True,
) -> None:
    """Computes these tensors, with all else that is recorded."""
    _XLAC.flush()
    if wait:
        _XLAC.wait()


def _xla_get_default_device() -> str:
    """Returns the current device, such as `"xla:0"`."""
    return f"xla:{_XLAC.current_device()}"


def _op_sharding(
    tile_assignment: list[Any], group_assignment: list[Any], replication_groups: list[list[int]], kind: int
) -> _XLAC.Sharding:
    """Tiles are nested lists of devices. A partial sharding has nested lists of indices of groups instead."""
    if kind in (ShardingType.REPLICATED, ShardingType.MAXIMAL):
        return tiling.replicated(0)
    if kind == ShardingType.TILED:
        tiles = torch.tensor(tile_assignment)
        return _XLAC.Sharding(tiles.shape, tiles.flatten().tolist())
    if kind == ShardingType.PARTIAL:
        tiles = torch.tensor(group_assignment)
        groups = [sorted(replication_groups[group]) for group in tiles.flatten().tolist()]
        return _XLAC.Sharding(tiles.shape, [device for group in groups for device in group])
    raise InvalidSharding(f"OpSharding: cannot make a sharding of the type {ShardingType(kind).name}")


def _full_to_shard(tensor: torch.Tensor) -> torch.Tensor:
    sharding = marks.marked_sharding(tensor)
    if sharding is None or sharding.is_manual:
        raise RuntimeError("_spmd_full_to_shard_shape: the tensor must first be given to mark_sharding")
    return _XLAC.to_manual(tensor, sharding)


def _shard_to_full(
    tensor: torch.Tensor, sharding: _XLAC.Sharding, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    if not marks.is_manual(tensor):
        raise RuntimeError("_spmd_shard_to_full_shape: the tensor is not manually sharded")
    return _XLAC.from_manual(tensor.to(dtype), tiling.for_rank(sharding, len(shape)), shape)
