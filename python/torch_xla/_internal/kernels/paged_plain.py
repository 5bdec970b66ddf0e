"""Attention over a paged cache in plain operators, with shapes that do not depend on the lengths.

The keys are read a few pages at a time, in a loop that ends with the longest sequence. So neither the memory nor the
work grows with the room that the page table has.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from torch_xla._internal.tracing import loops

_KEYS_AT_ONCE = 512

# From the numbers of pages, [sequences, pages], to keys and values, [heads, sequences, pages, slots, features].
Reader = Callable[[Tensor], tuple[Tensor, Tensor]]


def attend(
    q: Tensor,
    read: Reader,
    heads: int,
    page_size: int,
    table: Tensor,
    stops: Tensor,
    *,
    scale: float = 1.0,
    window: int | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """Each query sees the keys of its sequence that come before its stop, and gives zeros if there are none.

    `q` is [sequences, queries, heads, features], and `stops` [sequences, queries]. `heads` are those of the keys.
    """
    sequences, queries, _, features = q.shape
    if q.numel() == 0 or table.shape[1] == 0:
        return torch.zeros_like(q)
    at_once = max(1, _KEYS_AT_ONCE // page_size)
    if table.shape[1] <= 2 * at_once or q.device.type != "xla":
        at_once = table.shape[1]
    table = functional.pad(table, (0, -table.shape[1] % at_once))
    lengths, wide = stops.amax(1, keepdim=True), torch.promote_types(q.dtype, torch.float32)
    # Heads come first, where a matmul's one batch dimension can stay split along them.
    rows = q.unflatten(2, (heads, -1)).permute(2, 0, 1, 3, 4).flatten(2, 3)
    row_stops = stops.repeat_interleave(q.shape[2] // heads, dim=1)[..., None]

    def step(page: Tensor, top: Tensor, total: Tensor, sums: Tensor) -> tuple[Tensor, ...]:
        pages = page + torch.arange(at_once, dtype=torch.int32, device=q.device)
        # Beyond a sequence's end, the table and the cache may hold anything.
        numbers = table.index_select(1, pages).where(pages * page_size < lengths, 0)
        keys, values = (each.flatten(2, 3).to(q.dtype) for each in read(numbers))
        positions = page * page_size + torch.arange(at_once * page_size, dtype=torch.int32, device=q.device)
        values = values.where((positions < lengths)[..., None], 0)
        scores = rows.to(wide) @ keys.to(wide).mT * scale
        if soft_cap is not None:
            scores = (scores / soft_cap).tanh() * soft_cap
        is_seen = positions < row_stops
        if window is not None:
            is_seen = is_seen & (positions >= row_stops - window)
        scores = scores.where(is_seen, -torch.inf)
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, kept = (scores - new_top).exp(), (top - new_top).exp()
        sums = sums * kept + weights.to(q.dtype).to(wide) @ values.to(wide)
        return page + at_once, new_top, total * kept + weights.sum(-1, keepdim=True), sums

    state: tuple[Tensor, ...] = (
        table.new_zeros(()),
        q.new_full((*rows.shape[:-1], 1), torch.finfo(wide).min, dtype=wide),
        q.new_zeros((*rows.shape[:-1], 1), dtype=wide),
        q.new_zeros(rows.shape, dtype=wide),
    )
    if at_once == table.shape[1]:
        *_, total, sums = step(*state)
    else:
        end = lengths.amax()
        *_, total, sums = loops.while_loop(lambda page, *_: page * page_size < end, step, state)
    result: Tensor = (sums / total.where(total != 0, 1)).to(q.dtype)
    return result.view(heads, sequences, queries, -1, features).permute(1, 2, 0, 3, 4).flatten(2, 3)


class Blocks:
    """The tokens of sequences of any lengths, with each sequence's padded to whole blocks of the mean length.

    That at most doubles the tokens.

    Attributes:
        sequences: That of each block.
        offsets: Of each of a block's slots from the start of its sequence.
        is_used: Whether each slot has a token.
    """

    def __init__(self, starts: Tensor, lengths: Tensor, tokens: int) -> None:
        self._starts, self._lengths, self._tokens = starts, lengths, tokens
        self._size = -(-tokens // len(lengths))
        needed = (lengths + self._size - 1) // self._size
        block_ends = needed.cumsum(0, dtype=torch.int32)
        self._first_slots = (block_ends - needed) * self._size
        blocks = self._range(min(tokens, tokens // self._size + len(lengths)))
        self.sequences = self._sequence_of(blocks, block_ends)
        slots = blocks[:, None] * self._size + self._range(self._size)
        self.offsets = slots - self._first_slots[self.sequences, None]
        self.is_used = self.offsets < lengths[self.sequences, None]

    def _range(self, length: int) -> Tensor:
        return torch.arange(length, dtype=torch.int32, device=self._starts.device)

    def _sequence_of(self, positions: Tensor, ends: Tensor) -> Tensor:
        return (positions[:, None] >= ends).sum(1, dtype=torch.int32).clamp(max=len(ends) - 1)

    def pack(self, tokens: Tensor) -> Tensor:
        return tokens[(self._starts[self.sequences, None] + self.offsets).clamp(0, self._tokens - 1)]

    def unpack(self, blocks: Tensor) -> Tensor:
        """A token of no sequence is zero."""
        tokens, ends = self._range(self._tokens), self._starts[0] + self._lengths.cumsum(0, dtype=torch.int32)
        slots = tokens + (self._first_slots - self._starts)[self._sequence_of(tokens, ends)]
        found = blocks.flatten(0, 1)[slots.clamp(0, self.offsets.numel() - 1)]
        return found.where(((self._starts[0] <= tokens) & (tokens < ends[-1]))[:, None, None], 0)
