"""Cuts the scores of `flex_attention` into tiles, and loops over those in which the `BlockMask` lists a block."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_xla._internal.attention.flex_functions import Positions, on_tile
from torch_xla._internal.tracing import loops

# Up to this many scores for each head are one tile, as in `scaled_dot_product_attention`.
_MOST_PLAIN_SCORES = 1024 * 1024
_TILE = 512
# A TPU's registers have this many lanes.
_ALIGNMENT = 128
_PARTIAL, _FULL = 1, 2


class Blocks(NamedTuple):
    """For each row of a `BlockMask`, how many blocks it lists and their columns. Full ones need no mask function."""

    counts: Tensor
    columns: Tensor
    full_counts: Tensor | None
    full_columns: Tensor | None
    height: int
    width: int


class Axis:
    """The queries or the keys, as `count` tiles of one size. The last is padded."""

    def __init__(self, length: int, longest: int) -> None:
        self.length = length
        self.count = max(1, -(-length // longest))
        self.size = length if self.count == 1 else -(-length // (self.count * _ALIGNMENT)) * _ALIGNMENT

    def split(self, x: Tensor) -> Tensor:
        """From `[batch, heads, positions, ...]` to `[tiles, batch, heads, positions, ...]`."""
        if padding := self.count * self.size - self.length:
            x = functional.pad(x, (0, 0) * (x.dim() - 3) + (0, padding))
        return torch.unflatten(x, 2, (self.count, self.size)).movedim(2, 0)

    def join(self, tiles: Tensor) -> Tensor:
        return tiles.movedim(0, 2).flatten(2, 3)[:, :, : self.length]

    def positions(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        """And which of them exist. Padding repeats the last, since the user's functions index with them."""
        positions = tile[..., None] * self.size + torch.arange(self.size, device=tile.device)
        return positions.clamp(max=self.length - 1), positions < self.length

    def of(self, tiles: Tensor, tile: Tensor) -> Tensor:
        return tiles[0] if self.count == 1 else tiles.index_select(0, tile[None])[0]

    def add(self, tiles: Tensor, tile: Tensor, addend: Tensor) -> Tensor:
        return tiles + addend if self.count == 1 else tiles.index_add(0, tile[None], addend[None])


class Tiles:
    def __init__(
        self, query: Tensor, key: Tensor, blocks: Blocks | None, mask: Callable[..., Tensor]
    ) -> None:
        (self._batch, self._heads, queries, _), keys = query.shape, key.shape[2]
        self._device, self._blocks, self._mask = query.device, blocks, mask
        self._is_plain = queries * keys <= _MOST_PLAIN_SCORES
        self.queries = Axis(queries, queries if self._is_plain else _TILE)
        self.keys = Axis(keys, keys if self._is_plain else _TILE * max(1, _TILE // self.queries.size))
        self._kinds = None if blocks is None else self._kinds_of_blocks(blocks)

    def _range(self, length: int) -> Tensor:
        return torch.arange(length, device=self._device)

    def _kinds_of_blocks(self, blocks: Blocks) -> Tensor:
        """As `[batch or 1, heads or 1, rows, columns]`, with 0 for a block that is not listed."""
        rows, width = -(-self.queries.length // blocks.height), -(-self.keys.length // blocks.width)

        def listed(counts: Tensor, columns: Tensor, kind: int) -> Tensor:
            is_used = (
                (self._range(columns.shape[-1]) < counts[..., None]) & (columns >= 0) & (columns < width)
            )
            table = columns.new_zeros((*is_used.shape[:-1], width + 1))
            return table.scatter(-1, torch.where(is_used, columns, width).long(), kind)[..., :width]

        kinds = listed(blocks.counts, blocks.columns, _PARTIAL)
        if blocks.full_counts is not None and blocks.full_columns is not None:
            kinds = kinds.maximum(listed(blocks.full_counts, blocks.full_columns, _FULL))
        kinds = kinds[(None,) * (4 - kinds.dim())][:, :, :rows].to(torch.int8)
        for axis, size in enumerate((self._batch, self._heads)):
            if kinds.shape[axis] not in (1, size):  # PyTorch's kernels wrap around too.
                kinds = kinds.index_select(axis, self._range(size) % kinds.shape[axis])
        return kinds

    def _wanted(self, kinds: Tensor, blocks: Blocks) -> Tensor:
        """For each pair of tiles, whether any batch or head has a block in it."""
        wanted = kinds.amax((0, 1)) > 0
        for axis, block in (self.queries, blocks.height), (self.keys, blocks.width):
            starts, first = self._range(len(wanted)) * block, self._range(axis.count)[:, None] * axis.size
            overlaps = (starts < first + axis.size) & (starts + block > first)
            wanted = (overlaps[:, :, None] & wanted).any(1).T
        return wanted

    def at(self, row: Tensor, column: Tensor) -> tuple[Positions, Tensor]:
        """A tile's positions, and whether each of its queries sees each of its keys."""
        (queries, has_query), (keys, has_key) = self.queries.positions(row), self.keys.positions(column)
        positions = self._range(self._batch), self._range(self._heads), queries, keys
        # A graph that was exported on the CPU makes its constants there.
        seen = on_tile(lambda *each: self._mask(*each).to(self._device), [], positions)
        if self._kinds is not None and self._blocks is not None:
            kinds = self._kinds.index_select(2, queries // self._blocks.height)
            kinds = kinds.index_select(3, keys // self._blocks.width)
            seen = (kinds == _FULL) | ((kinds == _PARTIAL) & seen)
        return positions, seen & has_query[:, None] & has_key

    def sweep(
        self,
        visit_row: Callable[[Any, Sequence[Tensor], "Row"], tuple[Any, Sequence[Tensor]]],
        totals: Any,
        by_query: Sequence[Tensor],
    ) -> tuple[Any, list[Tensor]]:
        """`visit_row(totals, its part of by_query, row)` returns the next totals, and its part of the results."""
        if self._is_plain:
            totals, results = visit_row(totals, by_query, Row(self._range(1)[0], 1, None))
            return totals, list(results)
        schedule = []
        if self._kinds is not None and self._blocks is not None:
            wanted = self._wanted(self._kinds, self._blocks).int()
            schedule = [wanted.sum(1), wanted.argsort(dim=1, descending=True, stable=True)]

        def step(totals: Any, parts: Any) -> tuple[Any, Sequence[Tensor]]:
            own, number, schedule = parts
            return visit_row(totals, own, Row(number, *schedule or (self.keys.count, None)))

        parts = list(map(self.queries.split, by_query)), self._range(self.queries.count), schedule
        totals, results = loops.scan(step, totals, parts, self.queries.count)
        return totals, list(map(self.queries.join, results))


class Row(NamedTuple):
    """A tile of queries, which visits so many of the tiles of keys in `order`. By default that is their own."""

    number: Tensor
    visits: Tensor | int
    order: Tensor | None

    def fold(self, visit: Callable[[Any, Tensor], Any], state: Any) -> Any:
        """`visit(state, the number of a tile of keys)` returns the next state."""
        zero = torch.zeros_like(self.number)
        if isinstance(self.visits, int) and self.visits == 1:
            return visit(state, zero)

        def step(i: Tensor, state: Any) -> tuple[Tensor, Any]:
            return i + 1, visit(state, i if self.order is None else self.order.index_select(0, i[None])[0])

        if isinstance(
            self.visits, int
        ):  # A compiler needs no test from the device to run a loop of known length.
            return loops.scan(lambda carry, _: (step(*carry), None), (zero, state), None, self.visits)[0][1]
        return loops.while_loop(lambda i, _: i < self.visits, step, (zero, state))[1]
