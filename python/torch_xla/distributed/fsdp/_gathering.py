"""The life of one wrapper's full parameters, from a forward pass to the end of its backward pass."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_xla._internal.replicas.primitives import Group
from torch_xla._internal.replicas.shards import from_shards, stacked_shards


@dataclasses.dataclass
class Shard:
    parameter: nn.Parameter
    full_shape: torch.Size
    # The modules that hold it, with the name that each has for it.
    holders: list[tuple[nn.Module, str]]


@dataclasses.dataclass
class Settings:
    group: Group
    keep_rows: bool
    compute_dtype: torch.dtype | None
    reduces_in_float32: bool
    divisor_before: float
    divisor_after: float


def _gather(shards: Sequence[Shard], settings: Settings) -> list[Tensor]:
    own = [shard.parameter.detach() for shard in shards]
    own = [part.to(settings.compute_dtype) if part.is_floating_point() else part for part in own]
    stacks = settings.group.all_gather(own)
    return [
        from_shards(stacked, shard.full_shape).clone() for stacked, shard in zip(stacks, shards, strict=True)
    ]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shards: Sequence[Shard], settings: Settings, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.settings = settings
        ctx.set_materialize_grads(False)  # An unused parameter gets no gradient, as without sharding.
        gathered = _gather(shards, settings)
        ctx.mark_non_differentiable(
            *(full for full, own in zip(gathered, parameters, strict=True) if not own.requires_grad)
        )
        return tuple(gathered)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        settings: Settings = ctx.settings
        present = [grad for grad in grads if grad is not None]
        if settings.reduces_in_float32:
            present = [grad.to(torch.promote_types(grad.dtype, torch.float32)) for grad in present]
        parts = [
            stacked_shards(grad / settings.divisor_before, settings.group.size, settings.keep_rows)
            for grad in present
        ]
        sums = iter(settings.group.reduce_scatter(parts, "sum") if parts else ())
        return None, None, *(None if grad is None else next(sums) / settings.divisor_after for grad in grads)


class FullParameters:
    """Autograd saves these tensors and views of them, so they are freed and refilled through their storages."""

    def __init__(self, shards: Sequence[Shard], settings: Settings) -> None:
        self._shards, self._settings = shards, settings
        self._tensors: Sequence[Tensor] = _Gather.apply(
            shards, settings, *(shard.parameter for shard in shards)
        )
        self._freed = False

    def put_in_modules(self) -> None:
        self._put(self._tensors)

    def take_from_modules(self) -> None:
        self._put([shard.parameter for shard in self._shards])

    def _put(self, tensors: Sequence[Any]) -> None:
        for shard, tensor in zip(self._shards, tensors, strict=True):
            for module, name in shard.holders:
                module._parameters[name] = tensor

    def free(self) -> None:
        for tensor in self._tensors:
            tensor.untyped_storage().resize_(0)
        self._freed = True

    def begin_backward(self, grad: Tensor | None) -> None:
        """Back in the modules too, since checkpointing may run parts of them again."""
        if self._freed:
            for tensor, value in zip(self._tensors, _gather(self._shards, self._settings), strict=True):
                tensor.untyped_storage().resize_(value.nbytes)
                tensor.data.copy_(value)
            self._freed = False
        self.put_in_modules()
        torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def _end_backward(self) -> None:
        self.take_from_modules()
        self.free()
