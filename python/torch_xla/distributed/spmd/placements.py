"""Converts between meshes with partition specs and PyTorch's device meshes with placements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from torch_xla._internal.shardings import InvalidSharding
from torch_xla.distributed.spmd.mesh import Mesh, PartitionSpec

# `torch.distributed.tensor` is slow to import, and most programs never need it.
if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement
    from torch.distributed.tensor._dtensor_spec import DTensorSpec


def convert_to_xla_mesh(dt_mesh: DeviceMesh) -> Mesh:
    """Returns the `Mesh` with the devices, shape and names of a `DeviceMesh`."""
    if dt_mesh.device_type != "xla":
        raise InvalidSharding(f"expected a DeviceMesh of xla devices, but got one of {dt_mesh.device_type}")
    return Mesh(dt_mesh.mesh.flatten().tolist(), dt_mesh.mesh.shape, dt_mesh.mesh_dim_names)


def convert_to_xla_partition_spec(tensor: torch.Tensor, placements: Sequence[Placement]) -> PartitionSpec:
    """Returns the partition spec for a `Shard` or a `Replicate` on each axis of a mesh."""
    from torch.distributed.tensor import Shard

    groups: list[list[int]] = [[] for _ in tensor.shape]
    for axis, placement in enumerate(placements):
        if type(placement) is Shard:
            if not -tensor.dim() <= placement.dim < tensor.dim():
                raise IndexError(f"{placement!r} is out of range for a tensor of shape {list(tensor.shape)}")
            groups[placement.dim].append(axis)
        elif not placement.is_replicate():
            raise InvalidSharding(
                f"the placement {placement!r} is not supported: only Shard and Replicate are"
            )
    return tuple(group[0] if len(group) == 1 else tuple(group) or None for group in groups)


def spec_on_mesh(tensor: torch.Tensor, mesh: Mesh, placements: Sequence[Placement]) -> PartitionSpec:
    if len(placements) != len(mesh.mesh_shape):
        raise InvalidSharding(
            f"expected as many placements as the mesh has axes, {len(mesh.mesh_shape)}, but got {placements}"
        )
    return convert_to_xla_partition_spec(tensor, placements)


def to_dtensor_spec(tensor: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> DTensorSpec:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    dims = {axis: dim for dim, group in enumerate(mesh.axes_of(partition_spec)) for axis in group}
    return DTensorSpec(
        DeviceMesh("xla", mesh.get_logical_mesh().tolist(), mesh_dim_names=mesh.axis_names),
        tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in range(len(mesh.mesh_shape))),
        TensorMeta(tensor.shape, tensor.stride(), tensor.dtype),
    )
