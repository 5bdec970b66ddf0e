"""What a sharding means: its kind, and which part of a tensor each device holds."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_xla import _XLAC


class InvalidSharding(ValueError, AssertionError):
    """A mesh or a partition spec that cannot be used. Code written for torch_xla catches it as either type."""


class ShardingType(enum.IntEnum):
    """The kinds of sharding, with torch_xla's numbers. No tensor here is MAXIMAL, TUPLE or UNKNOWN."""

    REPLICATED = 0
    MAXIMAL = 1
    TUPLE = 2
    TILED = 3
    MANUAL = 4
    PARTIAL = 5
    UNKNOWN = 6


class Region(NamedTuple):
    """A device's part of a tensor, without padding. `replica` numbers the devices that hold the same part."""

    slices: tuple[slice, ...]
    replica: int

    @property
    def offsets(self) -> torch.Size:
        return torch.Size(part.start for part in self.slices)

    @property
    def sizes(self) -> torch.Size:
        return torch.Size(part.stop - part.start for part in self.slices)

    def unpad(self, shard: torch.Tensor) -> torch.Tensor:
        return shard[tuple(slice(size) for size in self.sizes)]


def check_shardable(caller: str, tensor: torch.Tensor) -> None:
    if not _XLAC.is_spmd():
        raise RuntimeError(
            f"{caller}: SPMD mode is off; call torch_xla.runtime.use_spmd() first, or set XLA_USE_SPMD=1"
        )
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{caller}: expected a tensor, but got {type(tensor).__name__}")
    if tensor.device.type != "xla":
        raise RuntimeError(f"{caller}: expected a tensor on the xla device, but got one on {tensor.device}")


def replicated(rank: int) -> _XLAC.Sharding:
    return _XLAC.Sharding([1] * rank, range(_XLAC.physical_device_count()))


def replica_count(sharding: _XLAC.Sharding) -> int:
    return len(sharding.devices) // math.prod(sharding.tiles)


def type_of(sharding: _XLAC.Sharding) -> ShardingType:
    if sharding.is_manual:
        return ShardingType.MANUAL
    if math.prod(sharding.tiles) == 1:
        return ShardingType.REPLICATED
    return ShardingType.TILED if replica_count(sharding) == 1 else ShardingType.PARTIAL


def is_split(sharding: _XLAC.Sharding | None) -> bool:
    return sharding is not None and type_of(sharding) in (ShardingType.TILED, ShardingType.PARTIAL)


def is_manual(tensor: torch.Tensor) -> bool:
    sharding = _XLAC.sharding_of(tensor)
    return sharding is not None and sharding.is_manual


def marked_sharding(tensor: torch.Tensor) -> _XLAC.Sharding | None:
    """The sharding that the user chose, as opposed to the partitioner."""
    return _XLAC.sharding_of(tensor) if _XLAC.has_cell(tensor) and _XLAC.is_marked(tensor) else None


def shard_shape(sharding: _XLAC.Sharding, shape: Sequence[int]) -> torch.Size:
    """Includes the padding."""
    return torch.Size(-(-size // tiles) for size, tiles in zip(shape, sharding.tiles, strict=True))


def regions(sharding: _XLAC.Sharding, shape: Sequence[int]) -> list[Region]:
    """In the order of the devices."""
    parts = [
        [slice(min(tile * step, size), min((tile + 1) * step, size), 1) for tile in range(tiles)]
        for size, step, tiles in zip(shape, shard_shape(sharding, shape), sharding.tiles, strict=True)
    ]
    places = itertools.product(itertools.product(*parts), range(replica_count(sharding)))
    by_device = dict(zip(sharding.devices, itertools.starmap(Region, places), strict=True))
    return [by_device[device] for device in sorted(by_device)]
