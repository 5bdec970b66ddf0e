"""From a jagged tensor's packed rows to a padded batch, and back. Its reductions and its softmax go this way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten


def _are_usual(x: Tensor, offsets: Sequence[Tensor]) -> bool:
    """The CPU has the errors for the rest."""
    return x.numel() > 0 and [(each.dim(), each.device) for each in offsets] == [(1, x.device)]


def _rows(x: Tensor, positions: Tensor, is_used: Tensor, otherwise: float) -> Tensor:
    found = x[positions.clamp(0, len(x) - 1)]
    return found.where(is_used.view(*is_used.shape, *[1] * (x.dim() - 1)), x.new_full((), otherwise))


def _to_padded(
    values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: float = 0.0
) -> Any:
    """A longer sequence is cut."""
    if not _are_usual(values, offsets) or len(max_lengths) != 1:
        return NotImplemented
    starts, ends = offsets[0][:-1], offsets[0][1:]
    are_bad = (starts < 0) | (ends < starts) | (ends > len(values))
    message = f"a jagged tensor has offsets that fall, or that leave its {len(values)} rows"
    starts = torch.ops.lazuli.checked(starts, are_bad, message)
    positions = starts[:, None] + torch.arange(max_lengths[0], dtype=starts.dtype, device=values.device)
    return _rows(values, positions, positions < ends[:, None], padding_value)


def _to_jagged(dense: Tensor, offsets: Sequence[Tensor], total_rows: int | None = None) -> Any:
    """Rows of no sequence are zeros."""
    if not _are_usual(dense, offsets) or dense.dim() < 2 or len(offsets[0]) != len(dense) + 1:
        return NotImplemented
    bounds, longest = offsets[0], dense.shape[1]
    total_rows = int(bounds[-1]) if total_rows is None else total_rows
    lengths = bounds.diff()
    are_bad = (lengths < 0) | (lengths > longest) | (bounds[0] < 0) | (bounds[-1] != total_rows)
    message = f"a jagged tensor's offsets must rise to its {total_rows} rows, in steps of up to the padded {longest}"
    bounds = torch.ops.lazuli.checked(bounds, are_bad, message)
    rows = torch.arange(total_rows, dtype=bounds.dtype, device=dense.device)
    sequences = torch.searchsorted(bounds[1:-1], rows, right=True)
    places = rows - bounds[sequences]
    return _rows(dense.flatten(0, 1), sequences * longest + places, places >= 0, 0)


TABLE: dict[OpOverload, Callable[..., Any]] = {
    aten._jagged_to_padded_dense_forward.default: _to_padded,
    aten._padded_dense_to_jagged_forward.default: _to_jagged,
}
