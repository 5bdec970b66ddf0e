"""Shards a batch that has just been moved to the device."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import torch

from torch_xla import _XLAC
from torch_xla._internal.data.nested import map_tensors
from torch_xla._internal.spmd import tiling


@runtime_checkable
class Spec(Protocol):
    """`ShardingSpec`, which belongs to a higher layer."""

    def can_apply(self, t: torch.Tensor) -> bool: ...
    def apply(self, t: torch.Tensor) -> None: ...


InputSharding = Spec | Mapping[Any, "InputSharding"] | None


def shard_inputs(data: Any, input_sharding: InputSharding) -> None:
    """A spec shards the tensors of its rank, and a mapping has one for each key. The rest are replicated."""
    if isinstance(input_sharding, Mapping):
        _shard_entries(data, input_sharding)
    elif input_sharding is not None and not isinstance(input_sharding, Spec):
        raise TypeError(
            f"input_sharding: expected a ShardingSpec or a dict of them, but got {type(input_sharding).__name__}"
        )
    elif input_sharding is not None or _XLAC.is_spmd():
        map_tensors(data, lambda tensor: _shard(tensor, input_sharding))


def _shard_entries(data: Any, specs: Mapping[Any, InputSharding]) -> None:
    if not isinstance(data, Mapping):
        raise ValueError(f"input_sharding is a dict, but the batch is a {type(data).__name__}")
    for key, value in data.items():
        if key in specs:
            shard_inputs(value, specs[key])
        elif _holds_tensors(value):
            raise KeyError(f"input_sharding has no entry for {key!r}; give it None to replicate that part")


def _holds_tensors(data: Any) -> bool:
    return map_tensors(data, lambda tensor: None) is not data


def _shard(tensor: torch.Tensor, spec: Spec | None) -> torch.Tensor:
    if tensor.is_cpu:  # Its container has kept it there.
        return tensor
    if spec is not None and spec.can_apply(tensor):
        spec.apply(tensor)
    elif _XLAC.is_spmd() and _XLAC.has_cell(tensor) and _XLAC.sharding_of(tensor) is None:
        _XLAC.mark_sharding(tensor, tiling.replicated(tensor.dim()))
    return tensor
