"""Sequences that lie end to end, as one long sequence in which each query sees a range of the keys.

The ranges are computed on the device, so new lengths are new data and not a new program.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Spans(NamedTuple):
    """Where each sequence starts, in rising order, and where it has ended. There may be gaps between them."""

    starts: Tensor
    ends: Tensor

    @classmethod
    def of(cls, offsets: Tensor, lengths: Tensor | None = None) -> "Spans":
        return cls(offsets[:-1].int(), (offsets[1:] if lengths is None else offsets[:-1] + lengths).int())

    def are_outside(self, count: int) -> Tensor:
        """Whether each fails to be a range of `count` rows that ends before the next one starts."""
        limits = torch.nn.functional.pad(self.starts, (0, 1), value=count)[1:]
        return (self.starts < 0) | (self.ends < self.starts) | (self.ends > limits)


def _facing(count: int, own: Spans, other: Spans) -> tuple[Tensor, Tensor, Spans, Spans]:
    """The positions, whether each is in a sequence, and that sequence's span here and in `other`."""
    positions = torch.arange(count, dtype=torch.int32, device=own.starts.device)
    # What comes before the first sequence is in an empty one.
    table = torch.nn.functional.pad(torch.stack([*own, *other]), (1, 0))
    start, end, first, last = table.index_select(1, torch.searchsorted(table[0, 1:], positions, right=True))
    return positions, positions < end, Spans(start, end), Spans(first, last)


def key_ranges(
    count: int,
    queries: Spans,
    keys: Spans,
    left: int | None = None,
    right: int | None = None,
    *,
    aligns_ends: bool = True,
) -> Tensor:
    """For each of `count` queries the first key that it sees, and the one after its last. One in a gap sees none.

    `left` and `right` say how far it sees from the key that it faces. A sequence's last query faces its last key, or
    without `aligns_ends` the first faces the first.
    """
    positions, is_inside, own, (first, last) = _facing(count, queries, keys)
    faced = positions + (last - own.ends if aligns_ends else first - own.starts)
    first = first if left is None else first.maximum(faced - left)
    last = last if right is None else last.minimum(faced + right + 1)
    return torch.where((is_inside & (first < last))[:, None], torch.stack([first, last], 1), 0)


def moved(x: Tensor, spans: Spans, to: Spans, count: int) -> Tensor:
    """The sequences of `x` at other places in `count` rows. Gaps become zeros, since NaN would spread from them."""
    positions, is_inside, own, source = _facing(count, to, spans)
    if spans is not to:
        x = x.index_select(0, torch.where(is_inside, positions - own.starts + source.starts, 0))
    return torch.where(is_inside[:, None, None], x, 0)
