"""The float8 matmuls of PyTorch that have no lowering, through those that have."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn.functional import ScalingType, SwizzleType

from torch_xla._internal.ops import grouped_matmul

aten = torch.ops.aten


def _scaled_mm(
    first: Tensor,
    second: Tensor,
    first_scales: Sequence[Tensor],
    first_recipes: Sequence[int],
    first_swizzles: Sequence[int],
    second_scales: Sequence[Tensor],
    second_recipes: Sequence[int],
    second_swizzles: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    if first.dim() != 2 or second.dim() != 2 or [dim % 2 for dim in contraction_dim] not in ([], [1, 0]):
        raise RuntimeError(
            f"scaled_mm: expected matrices that are contracted along the dimensions 1 and 0, but got the shapes "
            f"{list(first.shape)} and {list(second.shape)}, and contraction_dim={list(contraction_dim)}"
        )
    scale_a = _by_row("scale_a", first, first_scales, first_recipes, first_swizzles)
    scale_b = _by_row("scale_b", second.mT, second_scales, second_recipes, second_swizzles).mT
    return torch._scaled_mm(first, second, scale_a, scale_b, bias, None, out_dtype, use_fast_accum)


def _by_row(
    name: str,
    matrix: Tensor,
    scales: Sequence[Tensor],
    recipes: Sequence[int],
    swizzles: Sequence[int],
) -> Tensor:
    """The scales as a matrix, with a row for each row or block of rows, and a column for each block of terms."""
    if len(scales) != 1 or len(recipes) != 1 or recipes[0] == ScalingType.BlockWise1x16.value:
        raise NotImplementedError(f"scaled_mm: {name} is for float4, which the xla device lacks; use float8")
    (rows, terms), scale, recipe = matrix.shape, scales[0], ScalingType(recipes[0])
    is_swizzled = SwizzleType.SWIZZLE_32_4_4.value in swizzles
    blocks = _divide_up(terms, 32 if recipe == ScalingType.BlockWise1x32 else 128)
    tiles, padded_blocks = _divide_up(rows, 128), _divide_up(blocks, 4) * 4

    def shaped(*shape: int) -> Tensor:
        is_flat = is_swizzled or 1 in shape or scale.dim() == 1
        if scale.numel() != torch.Size(shape).numel() or not (is_flat or scale.shape == shape):
            raise ValueError(
                f"scaled_mm: for {recipe.name} scaling, {name} must have the shape {list(shape)}, but it has "
                f"{list(scale.shape)}"
            )
        return (scale.float() if scale.dtype == torch.float8_e8m0fnu else scale).reshape(shape)

    if recipe == ScalingType.TensorWise:
        return shaped(1, 1)
    if recipe == ScalingType.RowWise:
        return shaped(rows, 1)
    if recipe == ScalingType.BlockWise128x128:
        return shaped(padded_blocks, tiles)[:blocks].mT
    if not is_swizzled:
        return shaped(rows, blocks)
    # cuBLAS's order: tiles of 128 rows and 4 blocks, in each of which four runs of 32 rows are interleaved.
    in_tiles = shaped(tiles, padded_blocks // 4, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return in_tiles.reshape(tiles * 128, padded_blocks)[:rows, :blocks]


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


def _scaled_grouped_mm(
    first: Tensor,
    second: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if fault := grouped_matmul.fault_in_shapes(first, second, offs):
        raise RuntimeError(f"scaled_grouped_mm: {fault}")
    if any(x.element_size() != 1 or not x.is_floating_point() for x in (first, second)):
        raise RuntimeError(f"scaled_grouped_mm: expected float8, but got {first.dtype} and {second.dtype}")
    if bias is not None or scale_result is not None:
        raise RuntimeError("scaled_grouped_mm: PyTorch supports neither a bias nor scale_result")
    groups = len(first if offs is None else offs)
    for name, scale, operand, size in (
        ("scale_a", scale_a, first, first.shape[-2]),
        ("scale_b", scale_b, second, second.shape[-1]),
    ):
        flat = groups * size if first.dim() == second.dim() else size
        if scale.dtype != torch.float32 or scale.shape != (
            shape := (flat,) if operand.dim() == 2 else (groups, size)
        ):
            raise RuntimeError(
                f"scaled_grouped_mm: the xla device takes only row-wise scales, so {name} must be float32 of the "
                f"shape {list(shape)}, but it is {scale.dtype} of the shape {list(scale.shape)}"
            )
    sums = grouped_matmul.multiply(first, second, offs, torch.float32)
    if offs is None or sums.dim() == 3:
        scales = scale_a.reshape(groups, -1, 1) * scale_b.reshape(groups, 1, -1)
    elif second.dim() == 3:
        scales = scale_a[:, None] * scale_b[_groups_of(len(first), offs)]
    else:
        scales = scale_a[_groups_of(len(scale_b), offs)].mT * scale_b
    return (sums * scales).to(out_dtype or torch.bfloat16)


def _groups_of(count: int, ends: Tensor) -> Tensor:
    return (torch.arange(count, device=ends.device)[:, None] >= ends[:-1]).sum(1)


def _scaled_grouped_mm_with_recipes(
    first: Tensor,
    second: Tensor,
    first_scales: Sequence[Tensor],
    first_recipes: Sequence[int],
    first_swizzles: Sequence[int],
    second_scales: Sequence[Tensor],
    second_recipes: Sequence[int],
    second_swizzles: Sequence[int],
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    if [*first_recipes, *second_recipes] != [ScalingType.RowWise.value] * 2 or contraction_dim:
        raise NotImplementedError(
            "scaled_grouped_mm: the xla device takes only RowWise scales, and no contraction_dim"
        )
    return _scaled_grouped_mm(first, second, first_scales[0], second_scales[0], offs, bias, None, out_dtype)


TABLE: dict[OpOverload, Callable[..., Any]] = {
    aten._scaled_mm_v2.default: _scaled_mm,
    aten._scaled_grouped_mm.default: _scaled_grouped_mm,
    aten._scaled_grouped_mm_v2.default: _scaled_grouped_mm_with_recipes,
}
