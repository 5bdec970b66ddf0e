"""`grouped_mm`, the matmul in a mixture of experts, with shapes that do not depend on the routing.

PyTorch's own version reads the groups' sizes, so each step would be split, and would compile anew.

Where the matrices are split by expert, each device multiplies the rows of its own experts, and the results are summed.
"""

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.replicas.device_groups import is_manual
from torch_xla._internal.spmd import manual, tiling

OPERATOR = "aten::_grouped_mm"
# On `offs`, which is all that the weights' gradient is given of the forward pass.
_EXPERTS = "_split_of_experts"


def register() -> None:
    torch.library.impl(OPERATOR, "XLA", _grouped_mm)


class _Experts:
    """How the devices share the groups."""

    def __init__(self, sharding: _XLAC.Sharding) -> None:
        self._parts, self._devices = sharding.tiles[0], sharding.devices

    def sharding(self, rank: int) -> _XLAC.Sharding:
        return _XLAC.Sharding([self._parts] + [1] * (rank - 1), self._devices)

    def own(self, whole: Tensor) -> Tensor:
        return _XLAC.to_manual(whole, self.sharding(whole.dim()))

    def own_rows(self, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Where a device's groups end, and where its first begins. Groups that only fill the last shard are empty."""
        each = -(-len(ends) // self._parts)
        bounds = torch.cat([ends.new_zeros(1), ends, ends[-1:].expand(each * self._parts - len(ends))])
        return self.own(bounds[1:]), self.own(bounds[:-1:each])

    def total(self, term: Tensor) -> Tensor:
        across = manual.holders(self.sharding(1)).across
        return _XLAC.from_manual(
            across.all_reduce([term], "sum")[0], tiling.replicated(term.dim()), term.shape
        )


def _experts_of(first: Tensor, second: Tensor, ends: Tensor) -> _Experts | None:
    if not _XLAC.is_spmd() or any(is_manual(each) or each.numel() == 0 for each in (first, second, ends)):
        return None
    for operand in first, second:
        if operand.dim() == 3:
            sharding = _XLAC.sharding_of(operand)
            setattr(ends, _EXPERTS, sharding and sharding.tiles[0] > 1 and (sharding.tiles, sharding.devices))
    noted = getattr(ends, _EXPERTS, None)
    return _Experts(_XLAC.Sharding(*noted)) if noted else None


def _rows_by_group(
    rows: Tensor, matrices: Tensor, ends: Tensor, dtype: torch.dtype, experts: _Experts | None
) -> Tensor:
    if experts:
        return experts.total(
            torch.ops.lazuli.grouped_rows(rows, experts.own(matrices), *experts.own_rows(ends), dtype)
        )
    result: Tensor = torch.ops.lazuli.grouped_rows(rows, matrices, ends, None, dtype)
    return result


def _sums_by_group(
    first: Tensor, second: Tensor, ends: Tensor, dtype: torch.dtype, experts: _Experts | None
) -> Tensor:
    bounds = experts.own_rows(ends) if experts else (ends, None)
    sums: Tensor = torch.ops.lazuli.grouped_sums(first, second, *bounds, dtype)
    return _XLAC.from_manual(sums, experts.sharding(3), (len(ends), *sums.shape[1:])) if experts else sums


def _grouped_mm(
    first: Tensor,
    second: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if fault := fault_in_shapes(first, second, offs):
        raise RuntimeError(f"grouped_mm: {fault}")
    if first.dtype not in (torch.float32, torch.bfloat16, torch.float16) or second.dtype != first.dtype:
        raise RuntimeError(
            f"grouped_mm: expected operands of one float dtype of 16 or 32 bits, but got {first.dtype} and "
            f"{second.dtype}"
        )
    if bias is not None or out_dtype not in (None, first.dtype):
        raise RuntimeError("grouped_mm: PyTorch supports neither a bias nor an output of another dtype")
    return multiply(first, second, offs, first.dtype)


def multiply(first: Tensor, second: Tensor, offs: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The result has the operands' dtype, or is float32."""
    if offs is None:
        with torch._C._DisableAutocast():  # It does not know the operator, and must not see its parts.
            return torch.bmm(first.to(dtype), second.to(dtype))
    experts = _experts_of(first, second, offs)
    if second.dim() == 3:
        return _rows_by_group(first, second, offs, dtype, experts)
    if first.dim() == 3:
        return _rows_by_group(second.mT, first.mT, offs, dtype, experts).mT.contiguous()
    return _sums_by_group(first, second, offs, dtype, experts)


def fault_in_shapes(first: Tensor, second: Tensor, offs: Tensor | None) -> str | None:
    shapes = f"{list(first.shape)} and {list(second.shape)}"
    if not {first.dim(), second.dim()} <= {2, 3} or first.shape[-1] != second.shape[-2]:
        return f"operands of shapes {shapes} cannot be multiplied"
    if (offs is None) != (first.dim() == second.dim() == 3):
        return f"offs must be given exactly if an operand is a matrix, and their shapes are {shapes}"
    if offs is None:
        return None
    if offs.dim() != 1 or offs.dtype != torch.int32:
        return f"offs must be a vector of int32, but has shape {list(offs.shape)} and dtype {offs.dtype}"
    if any(operand.dim() == 3 and len(operand) != len(offs) for operand in (first, second)):
        return f"{len(offs)} groups do not fit operands of shapes {shapes}"
    return None
