"""Operators whose results' sizes depend on the data. As on CUDA, the host reads only the count."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_xla import _XLAC

aten = torch.ops.aten

_Groups = tuple[Tensor, Tensor, Tensor]


def _nonzero(x: Tensor) -> Tensor:
    return x.nonzero_static(size=int(x.count_nonzero()))


def _repeat_interleave(repeats: Tensor, *, output_size: None = None) -> Tensor:
    """The lowering serves a call that gives the size."""
    if repeats.dim() != 1:
        raise RuntimeError("repeat_interleave only accept 1D vector as repeat")
    if repeats.numel() == 0:
        return repeats.clone()
    least, total = torch.stack([repeats.min().long(), repeats.sum().long()]).tolist()
    if least < 0:
        raise RuntimeError("repeats can not be negative")
    return torch.repeat_interleave(repeats, output_size=total)


def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise NotImplementedError(f"bincount is not implemented for {x.dtype}")
    if minlength < 0:
        raise RuntimeError("minlength should be >= 0")
    if x.shape == (0,):
        return x.new_zeros(minlength, dtype=torch.int64)
    least, most = torch.stack(x.aminmax()).tolist() if x.dim() == 1 else (-1, -1)
    if least < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.shape != x.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(most + 1, minlength)).index_add_(0, x.long(), weights)


def _starts_run(rows: Tensor) -> Tensor:
    """Whether each element along the first dimension differs from the one before. A NaN always does."""
    return torch.cat([torch.ones_like(rows[:1], dtype=torch.bool), rows[1:] != rows[:-1]])


def _ranks(columns: Tensor) -> Tensor:
    """For each element, how many distinct ones in its column are less."""
    ordered, order = columns.sort(dim=0, stable=True)
    return torch.empty_like(order).scatter_(0, order, _starts_run(ordered).cumsum(0) - 1)


def _order_of_rows(rows: Tensor) -> Tensor:
    """Each round makes one key of two neighbouring columns, so that wide rows take few sorts."""
    while rows.shape[1] > 1:
        ranks = torch.nn.functional.pad(_ranks(rows), (0, rows.shape[1] % 2))
        rows = ranks[:, ::2] * len(rows) + ranks[:, 1::2]
    return rows[:, 0].argsort(stable=True)


def _groups(rows: Tensor, sorts: bool) -> _Groups:
    """Of a matrix's equal rows: the first of each group, each row's group, and the groups' sizes."""
    order = _order_of_rows(rows) if sorts else torch.arange(len(rows), device=rows.device)
    starts = _starts_run(rows[order] if sorts else rows).any(1)
    firsts, numbers = _nonzero(starts)[:, 0], starts.cumsum(0) - 1
    sizes = firsts.diff(append=firsts.new_full((1,), len(rows)))
    return order[firsts], torch.empty_like(order).scatter_(0, order, numbers), sizes


def _unique(x: Tensor, sorts: bool, gives_inverse: bool, gives_counts: bool) -> Any:
    if x.is_complex():
        return NotImplemented
    flat, nothing = x.flatten(), x.new_empty(0, dtype=torch.int64)
    firsts, inverse, counts = _groups(flat[:, None], sorts) if x.numel() else (nothing,) * 3
    return (
        flat[firsts],
        inverse.view(x.shape) if gives_inverse else nothing,
        counts if gives_counts else nothing,
    )


def _unique_along(x: Tensor, dim: int, sorts: bool) -> Any:
    """PyTorch's kernel gives all three results, whatever it is asked."""
    if x.is_complex() or x.numel() == 0 or x.dim() == 0:
        return NotImplemented
    firsts, inverse, counts = _groups(x.movedim(dim, 0).reshape(x.size(dim), -1), sorts)
    return x.index_select(dim, firsts), inverse, counts


def _unique_and_inverse(x: Tensor, sorted: bool = True, return_inverse: bool = False) -> Any:
    results = _unique(x, True, return_inverse, False)
    return results if results is NotImplemented else results[:2]


def _unique_sorted(
    x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    return _unique(x, True, return_inverse, return_counts)


def _unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _unique(x, False, return_inverse, return_counts) if dim is None else _unique_along(x, dim, False)


def _needing_values(op: OpOverload, function: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if _XLAC.has_cell(x) and _XLAC.depends_on_placeholder(x):
            raise _XLAC.PlaceholderError(
                f"{op._schema.name} needs its argument's values to know its result's size, but that depends on a "
                "placeholder"
            )
        return function(x, *args, **kwargs)

    return decompose


_FUNCTIONS: dict[OpOverload, Callable[..., Any]] = {
    aten.nonzero.default: _nonzero,
    aten.repeat_interleave.Tensor: _repeat_interleave,
    aten.bincount.default: _bincount,
    aten._unique.default: _unique_and_inverse,
    aten._unique2.default: _unique_sorted,
    aten.unique_consecutive.default: _unique_consecutive,
    aten.unique_dim.default: lambda x, dim, *_: _unique_along(x, dim, True),
    aten.unique_dim_consecutive.default: lambda x, dim, *_: _unique_along(x, dim, False),
}
TABLE = {op: _needing_values(op, function) for op, function in _FUNCTIONS.items()}
