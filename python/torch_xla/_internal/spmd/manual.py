"""Into and out of the regions in which each device computes on its own shard, and collectives within them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.replicas.collectives import scaled
from torch_xla._internal.spmd import marks, tiling


def as_manual(tensor: Tensor) -> Any:
    """If it is not manual yet, every device gets the whole."""
    return tensor if marks.is_manual(tensor) else Split.apply(tensor, tiling.replicated(tensor.dim()))


class Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, sharding: _XLAC.Sharding) -> Tensor:
        ctx.sharding, ctx.shape = sharding, whole.shape
        return _XLAC.to_manual(whole, sharding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # Every device that got a copy contributes, so the copies become a dimension, which is summed.
        copies = tiling.replica_count(ctx.sharding)
        apart = _XLAC.Sharding([*ctx.sharding.tiles, copies], ctx.sharding.devices)
        return Join.apply(as_manual(grad).unsqueeze(-1), apart, (*ctx.shape, copies)).sum(-1), None


class Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, sharding: _XLAC.Sharding, shape: Sequence[int]) -> Tensor:
        ctx.sharding = sharding
        return _XLAC.from_manual(shard, sharding, shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # The whole counts as the mean of the equal copies.
        return Split.apply(grad / tiling.replica_count(ctx.sharding), ctx.sharding), None, None


_REDUCERS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda parts: parts.sum(1, dtype=parts.dtype),
    "mul": lambda parts: parts.prod(1, dtype=parts.dtype),
    "min": lambda parts: parts.amin(1),
    "max": lambda parts: parts.amax(1),
    "and": lambda parts: functools.reduce(torch.bitwise_and, parts.unbind(1)),
    "or": lambda parts: functools.reduce(torch.bitwise_or, parts.unbind(1)),
}


def all_reduce(reduce_type: str, tensor: Tensor, scale: float, groups: Sequence[Sequence[int]]) -> Tensor:
    """Gives each device the reduction of its group's shards."""
    reduced, devices = _reduced("_xla_spmd_all_reduce", reduce_type, tensor, scale, list(map(sorted, groups)))
    result: Tensor = Split.apply(reduced, _XLAC.Sharding([len(reduced)] + [1] * tensor.dim(), devices))
    return result.squeeze(0)


def reduce_scatter(
    reduce_type: str,
    tensor: Tensor,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Sequence[Sequence[int]],
) -> Tensor:
    """Gives each device its own part of that, in the group's order."""
    caller = "_xla_spmd_reduce_scatter"
    reduced, devices = _reduced(caller, reduce_type, tensor, scale, groups)
    if shard_count * len(reduced) != len(devices) or tensor.size(scatter_dim) % shard_count:
        raise ValueError(
            f"{caller}: cannot make {shard_count} parts of dimension {scatter_dim} of the shape "
            f"{list(tensor.shape)} for groups of {len(devices) // len(reduced)} devices"
        )
    tiles = [1] * tensor.dim()
    tiles[scatter_dim] = shard_count
    result: Tensor = Split.apply(reduced, _XLAC.Sharding([len(reduced), *tiles], devices))
    return result.squeeze(0)


def _reduced(
    caller: str, reduce_type: str, tensor: Tensor, scale: float, groups: Sequence[Sequence[int]]
) -> tuple[Tensor, list[int]]:
    """A row for each group, and the devices in order. The partitioner makes a collective of the reduction."""
    marks.check_shardable(caller, tensor)
    if reduce_type not in _REDUCERS:
        raise ValueError(f"{caller}: expected one of {', '.join(_REDUCERS)}, but got {reduce_type!r}")
    every = list(range(_XLAC.physical_device_count()))
    groups = groups or [every]
    devices = [int(device) for group in groups for device in group]
    if sorted(devices) != every or len(set(map(len, groups))) > 1:
        raise ValueError(
            f"{caller}: the groups {groups} must be of one size, and name each of the devices 0 to {every[-1]} once"
        )
    grid = len(groups), len(groups[0])
    sharding = _XLAC.Sharding([*grid] + [1] * tensor.dim(), devices)
    parts = Join.apply(as_manual(tensor)[None, None], sharding, (*grid, *tensor.shape))
    return scaled(_REDUCERS[reduce_type](parts), scale), devices
