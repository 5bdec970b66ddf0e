"""Regions of a program in which each device computes on its own shard, and the partitioner keeps out."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_xla._internal.shardings import InvalidSharding
from torch_xla._internal.spmd import marks, tiling
from torch_xla._internal.spmd.manual import Join, Split, as_manual
from torch_xla.distributed.spmd.mesh import Mesh, PartitionSpec, mesh_or_global, sharding_for
from torch_xla.distributed.spmd.xla_sharded_tensor import (
    XLAShardedTensor,
    unwrap_sharded_tensor,
    wrap_as_sharded_tensor,
    wrap_on_mesh,
)


def enable_manual_sharding(
    t: torch.Tensor, partition_spec: PartitionSpec, *, mesh: Mesh | None = None
) -> XLAShardedTensor:
    """Returns a tensor with the shape of one shard, which on each device holds that device's shard.

    Operators on it run on every device separately, until `disable_manual_sharding`. Gradients flow through both.

    Args:
        t: The whole tensor.
        partition_spec: How to split it, as for `mark_sharding`.
        mesh: By default the global mesh.
    """
    caller = "enable_manual_sharding"
    marks.check_shardable(caller, t)
    sharding = sharding_for(caller, t.shape, mesh_or_global(caller, mesh), partition_spec)
    return wrap_as_sharded_tensor(Split.apply(unwrap_sharded_tensor(t), sharding))


def disable_manual_sharding(
    t: torch.Tensor, partition_spec: PartitionSpec, full_shape: Sequence[int], *, mesh: Mesh | None = None
) -> XLAShardedTensor:
    """Returns the tensor of shape `full_shape` whose shards are each device's `t`.

    Along a mesh axis that `partition_spec` does not name, the devices must hold equal values.
    """
    caller = "disable_manual_sharding"
    marks.check_shardable(caller, t)
    mesh = mesh_or_global(caller, mesh)
    sharding = sharding_for(caller, full_shape, mesh, partition_spec)
    if t.shape != (expected := tiling.shard_shape(sharding, full_shape)):
        raise InvalidSharding(
            f"{caller}: the shape {list(full_shape)} split by {partition_spec} has shards of the shape "
            f"{list(expected)}, but the tensor has {list(t.shape)}"
        )
    whole = Join.apply(as_manual(unwrap_sharded_tensor(t)), sharding, tuple(full_shape))
    return wrap_on_mesh(whole, mesh, partition_spec)


def _mark_manual_sharding(t: torch.Tensor) -> XLAShardedTensor:
    """Returns the tensor as a manual one. If it is not one yet, every device gets the whole."""
    marks.check_shardable("_mark_manual_sharding", t)
    return wrap_as_sharded_tensor(as_manual(unwrap_sharded_tensor(t)))
