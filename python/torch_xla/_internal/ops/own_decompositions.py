"""Decompositions that PyTorch's table lacks, or has in a form that differs from the kernel."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_xla._internal.ops import counted, jagged_padding, scaled_matmul, sequences, sparse_gradients

aten = torch.ops.aten

Function = TypeVar("Function", bound=Callable[..., Any])
Indices = Sequence[Tensor | None]

TABLE: dict[OpOverload, Callable[..., Any]] = {
    aten._embedding_bag_backward.default: sparse_gradients.embedding_bag,
    **counted.TABLE,
    **jagged_padding.TABLE,
    **scaled_matmul.TABLE,
    **sequences.TABLE,
}


def _decomposes(*ops: OpOverload) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TABLE.update(dict.fromkeys(ops, function))
        return function

    return register


@_decomposes(aten.equal.default)
def _equal(first: Tensor, second: Tensor) -> bool:
    if first.device != second.device:
        raise RuntimeError(
            f"equal: expected tensors on one device, but got {first.device} and {second.device}"
        )
    return first.shape == second.shape and bool((first == second).all())


@_decomposes(aten._assert_async.default, aten._assert_async.msg)
def _assert(condition: Tensor, message: str = "") -> None:
    if not condition:
        raise RuntimeError(message or "Expected Tensor with single nonzero value, but got zero")


def _masks_as_positions(x: Tensor, indices: Indices) -> Indices:
    positions: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            positions.append(index)
        elif index.shape == x.shape[len(positions) : len(positions) + index.dim()]:
            positions += index.nonzero().unbind(1)
        else:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(x.shape)} at index {len(positions)}"
            )
    return positions


def _has_0d_mask(indices: Indices) -> bool:
    return any(i is not None and i.dtype in (torch.bool, torch.uint8) and i.dim() == 0 for i in indices)


@_decomposes(aten.index.Tensor)
def _index(x: Tensor, indices: Indices) -> Any:
    return NotImplemented if _has_0d_mask(indices) else aten.index(x, _masks_as_positions(x, indices))


@_decomposes(aten._index_put_impl_.default)
def _index_put(x: Tensor, indices: Indices, *args: Any) -> Any:
    if _has_0d_mask(indices):
        return NotImplemented
    return aten._index_put_impl_(x, _masks_as_positions(x, indices), *args)


@_decomposes(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"masked_select: expected BoolTensor for mask, but got {mask.dtype}")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


def _overlap(first: Tensor, second: Tensor) -> bool:
    """As PyTorch's kernels do, it gives up on tensors with gaps."""
    starts, ends = zip(*((x.data_ptr(), x.data_ptr() + x.nbytes) for x in (first, second)), strict=True)
    return first.is_contiguous() and second.is_contiguous() and max(starts) < min(ends)


@_decomposes(aten.masked_select.out)
def _masked_select_out(x: Tensor, mask: Tensor, *, out: Tensor) -> Tensor:
    if _overlap(out, x) or _overlap(out, mask):
        raise RuntimeError("masked_select: unsupported operation: out shares memory with an input")
    if out.dtype != x.dtype:
        raise RuntimeError(f"masked_select: expected out to have dtype {x.dtype}, but got {out.dtype}")
    return torch.cat([_masked_select(x, mask)], out=out)


def _triangle(
    rows: int, columns: int, offset: int, is_lower: bool, dtype: torch.dtype | None, device: Any
) -> Tensor:
    """Counts along the rows, where PyTorch's own takes square roots in float64."""
    if min(rows, columns) < 0:
        raise RuntimeError(f"row and col must be non-negative, got {rows} and {columns}")
    if dtype not in (None, torch.int32, torch.int64):
        raise NotImplementedError(f"the indices of a triangle are not implemented for {dtype}")

    def lengths_on(where: Any) -> Tensor:
        edges = (torch.arange(rows, device=where) + (offset + is_lower)).clamp(0, columns)
        return edges if is_lower else columns - edges

    lengths, count = lengths_on(device), int(lengths_on("cpu").sum())
    row = torch.repeat_interleave(lengths, output_size=count)
    from_end = torch.arange(count, device=device) - lengths.cumsum(0)[row]
    return torch.stack([row, from_end + (lengths[row] if is_lower else columns)]).to(dtype or torch.int64)


@_decomposes(aten.tril_indices.default)
def _tril_indices(row: int, col: int, offset: int = 0, **options: Any) -> Tensor:
    return _triangle(row, col, offset, True, options.get("dtype"), options["device"])


@_decomposes(aten.triu_indices.default)
def _triu_indices(row: int, col: int, offset: int = 0, **options: Any) -> Tensor:
    return _triangle(row, col, offset, False, options.get("dtype"), options["device"])


@_decomposes(aten.addbmm.default)
def _addbmm(addend: Tensor, first: Tensor, second: Tensor, **factors: Any) -> Tensor:
    if first.dim() != 3 or second.dim() != 3 or first.shape[::2] != second.shape[:2]:
        raise RuntimeError(
            f"addbmm: batches of shapes {list(first.shape)} and {list(second.shape)} cannot be multiplied"
        )
    return torch.addmm(addend, first.transpose(0, 1).flatten(1), second.flatten(0, 1), **factors)


@_decomposes(aten._int_mm.default)
def _int_mm(first: Tensor, second: Tensor) -> Tensor:
    return first.int() @ second.int()
