"""The primitive collectives with gradients, which are those of the sum of all ranks' losses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla._internal.replicas.primitives import Group

_Map = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Linear(torch.autograd.Function):
    """A linear map, whose gradient is its transpose."""

    @staticmethod
    def forward(ctx: Any, forward: _Map, transpose: _Map, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.maps = transpose, forward
        return tuple(forward(tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Linear.apply(*ctx.maps, *grads)


class _Nonlinear(torch.autograd.Function):
    """An all-reduce by product, minimum or maximum. Ties share their gradient."""

    @staticmethod
    def forward(ctx: Any, group: Group, reduction: str, tensor: Tensor) -> Tensor:
        ctx.group, ctx.reduction = group, reduction
        [result] = group.all_reduce([tensor], reduction)
        ctx.save_for_backward(tensor, result)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        tensor, result = ctx.saved_tensors
        if ctx.reduction == "mul":  # Dividing the product by this rank's factor would fail at zero.
            [factors] = ctx.group.all_gather([tensor])
            factors[ctx.group.position] = 1
            return None, None, ctx.group.all_reduce([grad], "sum")[0] * factors.prod(0).conj()
        chosen = (tensor == result).to(grad.dtype)
        total, ties = ctx.group.all_reduce([grad, chosen], "sum")
        return None, None, total * chosen / ties


def _needs_grad(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors)


def _apply(forward: _Map, transpose: _Map, tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(_Linear.apply(forward, transpose, *tensors) if _needs_grad(tensors) else forward(tensors))


def all_reduce(group: Group, tensor: Tensor, reduction: str) -> Tensor:
    def reduce(tensors: Sequence[Tensor]) -> list[Tensor]:
        return group.all_reduce(tensors, reduction)

    if reduction in ("mul", "min", "max") and _needs_grad([tensor]):
        result: Tensor = _Nonlinear.apply(group, reduction, tensor)
        return result
    return _apply(reduce, reduce, [tensor])[0]


def all_gather(group: Group, tensors: Sequence[Tensor]) -> list[Tensor]:
    return _apply(group.all_gather, lambda grads: group.reduce_scatter(grads, "sum"), tensors)


def reduce_scatter(group: Group, tensors: Sequence[Tensor], reduction: str) -> list[Tensor]:
    if reduction != "sum" and _needs_grad(tensors):
        return [all_reduce(group, tensor, reduction)[group.position] for tensor in tensors]
    return _apply(lambda parts: group.reduce_scatter(parts, reduction), group.all_gather, tensors)


def all_to_all(group: Group, tensor: Tensor) -> Tensor:
    return _apply(group.all_to_all, group.all_to_all, [tensor])[0]


def permute(group: Group, tensor: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    back = [pair[::-1] for pair in pairs]
    return _apply(
        lambda given: group.permute(given, pairs), lambda grads: group.permute(grads, back), [tensor]
    )[0]
