"""`gmm` and `tgmm`, the matmuls of a mixture of experts. Each is the other's gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla._internal.kernels import choice, operators
from torch_xla._internal.kernels.checks import Checks
from torch_xla._internal.kernels.splitting import Split


def _check(
    check: Checks,
    lhs: Tensor,
    rhs: Tensor,
    sizes: Tensor,
    tiling: Sequence[int] | None,
    offset: Tensor | None,
    groups: int | None,
) -> None:
    check.one_device(lhs=lhs, rhs=rhs)
    check.require(lhs.device.type in ("xla", "meta"), f"expected xla tensors, but got ones on {lhs.device}")
    for name, operand in ("lhs", lhs), ("rhs", rhs):
        if operand.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(
                f"{check.caller}: {name} must be a float of 16 or 32 bits, but is {operand.dtype}"
            )
    check.integers("group_sizes", sizes, "all groups")
    if groups is not None and not 0 <= groups <= sizes.shape[0]:
        check.require(False, f"there are {groups} groups, but group_sizes has {sizes.shape[0]}")
    if offset is not None:
        check.integers("group_offset", offset, *[1] * min(offset.dim(), 1))
    if tiling is not None:
        check.require(
            len(tiling) == 3, f"tiling must have a size for each of m, k and n, but is {list(tiling)}"
        )
        for dim, tile in zip("mkn", tiling, strict=True):
            if tile <= 0 or tile < check.sizes[dim]:
                check.blocks([f"of {dim}"], [tile])


def _gmm_like(lhs: Tensor, *arguments: Any) -> Tensor:
    return lhs.new_empty(_check_gmm(lhs, *arguments[:-1]))


def _check_gmm(
    lhs: Tensor,
    rhs: Tensor,
    sizes: Tensor,
    tiling: Sequence[int] | None,
    offset: Tensor | None,
    transposed: bool,
) -> tuple[int, int]:
    check = Checks("gmm")
    check.shape("lhs", lhs, "m", "k")
    check.shape("rhs", rhs, "groups", *("nk" if transposed else "kn"))
    _check(check, lhs, rhs, sizes, tiling, offset, rhs.shape[0])
    return check.sizes["m"], check.sizes["n"]


def _gmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: Sequence[int] | None,
    group_offset: Tensor | None,
    transpose_rhs: bool,
    split_like: Tensor | None,
) -> Tensor:
    m, n = _check_gmm(lhs, rhs, group_sizes, tiling, group_offset, transpose_rhs)
    if lhs.numel() == 0 or rhs.numel() == 0:
        return lhs.new_zeros(m, n)
    uses_kernel = choice.wants_kernel("gmm", lhs) and choice.is_clear("gmm", choice.obstacle_in(lhs, rhs))
    letters = "gnk" if transpose_rhs else "gkn"
    operands = [(rhs, letters), (lhs, "mk"), (split_like, "mn")]
    split = Split({"g": len(rhs), "m": m, "n": n, "k": lhs.shape[1]}, operands, uses_kernel)
    start, ends = _own_rows(split, group_sizes.to(lhs.device), group_offset, len(rhs), m)
    rows, matrices = split.shard(lhs, "mk"), split.shard(rhs, letters)
    if uses_kernel:
        from torch_xla._internal.kernels.tpu import grouped

        product = grouped.gmm(rows, matrices, start, ends, tiling, transpose_rhs)
    else:
        product = _multiply(rows, matrices.mT if transpose_rhs else matrices, ends)
        product = product.where(_is_within(start, ends, len(rows))[:, None], 0)
    return split.join(product, "mn").contiguous()


def _tgmm_like(lhs: Tensor, *arguments: Any) -> Tensor:
    return lhs.new_empty(_check_tgmm(lhs, *arguments[:-1]))


def _check_tgmm(
    lhs: Tensor,
    rhs: Tensor,
    sizes: Tensor,
    tiling: Sequence[int] | None,
    offset: Tensor | None,
    groups: int | None,
) -> tuple[int, int, int]:
    check = Checks("tgmm")
    check.shape("lhs", lhs, "k", "m")
    check.shape("rhs", rhs, "m", "n")
    _check(check, lhs, rhs, sizes, tiling, offset, groups)
    return sizes.shape[0] if groups is None else groups, check.sizes["k"], check.sizes["n"]


def _tgmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: Sequence[int] | None,
    group_offset: Tensor | None,
    num_actual_groups: int | None,
    split_like: Tensor | None,
) -> Tensor:
    groups, k, n = _check_tgmm(lhs, rhs, group_sizes, tiling, group_offset, num_actual_groups)
    if lhs.numel() == 0 or rhs.numel() == 0 or groups == 0:
        return lhs.new_zeros(groups, k, n)
    uses_kernel = choice.wants_kernel("tgmm", lhs) and choice.is_clear("tgmm", choice.obstacle_in(lhs, rhs))
    operands = [(split_like, "gkn"), (lhs, "km"), (rhs, "mn")]
    split = Split({"g": groups, "m": len(rhs), "n": n, "k": k}, operands, uses_kernel)
    start, ends = _own_rows(split, group_sizes.to(lhs.device), group_offset, groups, len(rhs))
    columns, rows = split.shard(lhs, "km"), split.shard(rhs, "mn")
    if uses_kernel:
        from torch_xla._internal.kernels.tpu import grouped

        product = grouped.tgmm(columns, rows, start, ends, tiling)
    else:
        is_within = _is_within(start, ends, len(rows))
        product = _multiply(columns.where(is_within, 0), rows.where(is_within[:, None], 0), ends)
    return split.join(product, "gkn").contiguous()


def _own_rows(
    split: Split, sizes: Tensor, offset: Tensor | None, groups: int, rows: int
) -> tuple[Tensor, Tensor]:
    """Among a device's own rows, where the first of its groups starts, and where each ends."""
    is_negative, sizes = sizes < 0, sizes.int().clamp(min=0)
    ends = sizes.cumsum(0, dtype=torch.int32)
    message = f"group_sizes must not be negative, nor add up to more than the {rows} rows"
    ends = torch.ops.lazuli.checked(ends, is_negative | (ends > rows), message)
    bounds = torch.stack([ends - sizes, ends]).clamp(max=rows)
    if offset is None:
        bounds = bounds[:, :groups]
    else:
        bounds = bounds.index_select(
            1, offset.to(sizes.device).int() + torch.arange(groups, device=sizes.device)
        )
    bounds = split.shard(bounds, "_g")
    if split.splits("m"):
        bounds = (bounds - split.first_piece("m", sizes.device)).clamp(0, split.pieces_of_shard("m"))
    return bounds[0, :1], bounds[1]


def _is_within(start: Tensor, ends: Tensor, rows: int) -> Tensor:
    row = torch.arange(rows, dtype=torch.int32, device=ends.device)
    return (start <= row) & (row < ends[-1])


def _multiply(lhs: Tensor, rhs: Tensor, ends: Tensor) -> Tensor:
    common = torch.promote_types(lhs.dtype, rhs.dtype)
    return torch._grouped_mm(lhs.to(common), rhs.to(common), ends).to(lhs.dtype)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    lhs, rhs, sizes, ctx.tiling, offset, ctx.option, *_ = inputs
    ctx.save_for_backward(lhs, rhs, sizes, offset)


def _swapped(tiling: Sequence[int] | None) -> Sequence[int] | None:
    return tiling and (tiling[0], tiling[2], tiling[1])


def gradient_of_lhs(
    grad: Tensor,
    lhs: Tensor,
    rhs: Tensor,
    sizes: Tensor,
    tiling: Sequence[int] | None,
    offset: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    product: Tensor = torch.ops.lazuli.gmm(
        grad, rhs, sizes, _swapped(tiling), offset, not transposed, lhs.detach()
    )
    return product.to(lhs.dtype)


def gradient_of_rhs(
    grad: Tensor,
    lhs: Tensor,
    rhs: Tensor,
    sizes: Tensor,
    tiling: Sequence[int] | None,
    offset: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    first, second, tiling = (grad, lhs, _swapped(tiling)) if transposed else (lhs, grad, tiling)
    first = first.mT.to(torch.promote_types(first.dtype, rhs.dtype))
    product: Tensor = torch.ops.lazuli.tgmm(first, second, sizes, tiling, offset, rhs.shape[0], rhs.detach())
    return product.to(rhs.dtype)


def _gmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    lhs, rhs, sizes, offset = ctx.saved_tensors
    operands = grad, lhs, rhs, sizes, ctx.tiling, offset, ctx.option
    grad_lhs = gradient_of_lhs(*operands) if ctx.needs_input_grad[0] else None
    grad_rhs = gradient_of_rhs(*operands) if ctx.needs_input_grad[1] else None
    return grad_lhs, grad_rhs, None, None, None, None, None


def _tgmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    lhs, rhs, sizes, offset = ctx.saved_tensors
    grad_lhs = grad_rhs = None
    if ctx.needs_input_grad[0]:
        grad_lhs = torch.ops.lazuli.gmm(
            rhs, grad, sizes, _swapped(ctx.tiling), offset, True, lhs.detach().mT
        ).mT
    if ctx.needs_input_grad[1]:
        grad_rhs = torch.ops.lazuli.gmm(lhs.mT, grad, sizes, ctx.tiling, offset, False, rhs.detach())
    return grad_lhs, grad_rhs, None, None, None, None, None


# `split_like` is the tensor whose gradient the result is. Its sharding is known, and the incoming gradient's is not.
_SCHEMA = (
    "(Tensor lhs, Tensor rhs, Tensor sizes, int[]? tiling, Tensor? offset, {}, Tensor? split_like) -> Tensor"
)
operators.define("lazuli::gmm", _SCHEMA.format("bool transposed"), _gmm, _gmm_like)
operators.define("lazuli::tgmm", _SCHEMA.format("SymInt? groups"), _tgmm, _tgmm_like)
torch.library.register_autograd("lazuli::gmm", _gmm_backward, setup_context=_keep)
torch.library.register_autograd("lazuli::tgmm", _tgmm_backward, setup_context=_keep)
