"""Marks the dimensions whose sizes will vary, so that their first graph is already compiled for a bucket."""

import operator
from collections.abc import Iterable

import torch

from torch_xla import _XLAC

_UNBOUNDED = -1


def checked_buckets(buckets: Iterable[int]) -> list[int]:
    """In ascending order."""
    try:
        sizes = sorted({operator.index(size) for size in buckets})
    except TypeError:
        raise TypeError(f"buckets must be a list of integers, but got {buckets!r}") from None
    if sizes and not 1 <= sizes[0] <= sizes[-1] < 2**31:
        raise ValueError(f"a bucket must be from 1 to 2**31 - 1, but got {sizes}")
    return sizes


def mark(tensor: torch.Tensor, dim: int, buckets: Iterable[int] = (), largest: int | None = None) -> None:
    """Does nothing to a tensor that has no storage on the device."""
    if _XLAC.has_cell(tensor):
        _XLAC.mark_varying(tensor, dim, list(buckets), _UNBOUNDED if largest is None else min(largest, 2**62))
