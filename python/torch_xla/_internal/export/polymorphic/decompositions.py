"""Other spellings of the operators whose lowerings have no one form for all sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload

aten = torch.ops.aten


def find(operator: Any) -> Callable[..., Any] | None:
    if not isinstance(operator, OpOverload):
        return None
    if operator in _OWN:
        return _OWN[operator]
    return operator.decompose if operator._can_decompose() else decomposition_table.get(operator)


def _bins(inputs: int, outputs: int, device: torch.device) -> Tensor:
    """Row i is true for the inputs that adaptive pooling gives to output i."""
    output, position = torch.arange(outputs, device=device)[:, None], torch.arange(inputs, device=device)
    return ((position + 1) * outputs > output * inputs) & (position * outputs < (output + 1) * inputs)


def _adaptive_average(x: Tensor, sizes: Sequence[int]) -> Tensor:
    mean = x.to(torch.promote_types(x.dtype, torch.float32))
    for axis, size in enumerate(sizes, x.dim() - len(sizes)):
        bins = _bins(x.shape[axis], size, x.device)
        sums = torch.where(bins, mean.transpose(axis, -1).unsqueeze(-2), 0).sum(-1)
        mean = (sums / bins.sum(-1)).transpose(axis, -1)
    return mean.to(x.dtype)


def _adaptive_maximum(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    rows, columns = (_bins(x.shape[i - 2], sizes[i], x.device) for i in range(2))
    bins = rows[:, None, :, None] & columns[:, None, :]
    values, indices = torch.where(bins, x[..., None, None, :, :], -torch.inf).flatten(-2).max(-1)
    return values, indices


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, (torch.arange(x.shape[dim], device=x.device) - shift) % x.shape[dim])
    return x


def _top(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    return tuple(each.narrow(dim, 0, k) for each in x.sort(dim=dim, descending=largest, stable=True))


_OWN: dict[Any, Callable[..., Any]] = {
    aten.adaptive_avg_pool1d.default: _adaptive_average,
    aten.adaptive_avg_pool2d.default: _adaptive_average,
    aten.adaptive_avg_pool3d.default: _adaptive_average,
    aten._adaptive_avg_pool2d.default: _adaptive_average,
    aten._adaptive_avg_pool3d.default: _adaptive_average,
    aten.adaptive_max_pool2d.default: _adaptive_maximum,
    aten.roll.default: _roll,
    aten.topk.default: _top,
}
