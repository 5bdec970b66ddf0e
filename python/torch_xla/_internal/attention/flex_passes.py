"""The two passes of `flex_attention`, a tile at a time: a running softmax, and its recomputation for the gradients."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla._internal.attention.flex_functions import Positions, ScoreGradient, add_term, on_tile
from torch_xla._internal.attention.flex_tiles import Blocks, Row, Tiles

# PyTorch's operators exchange logarithms to the base 2.
_LN_2 = math.log(2)


@dataclasses.dataclass
class Operands:
    query: Tensor
    key: Tensor
    value: Tensor
    blocks: Blocks | None
    scale: float
    score_captures: Sequence[Any]
    mask_captures: Sequence[Any]


class Attention:
    def __init__(self, operands: Operands, score: Callable[..., Tensor], mask: Callable[..., Tensor]) -> None:
        self._given, self._score = operands, score
        self._narrow = operands.query.dtype
        self._wide = torch.float64 if self._narrow == torch.float64 else torch.float32
        self._tiles = Tiles(
            operands.query, operands.key, operands.blocks, lambda *at: mask(*at, *operands.mask_captures)
        )
        self._keys, self._values = map(self._tiles.keys.split, (operands.key, operands.value))

    def _rounded(self, x: Tensor) -> Tensor:
        """A product of two such factors takes them in 16 bits, and sums in 32."""
        return x.to(self._narrow).to(self._wide)

    def _product(self, by_query: Tensor, by_key: Tensor) -> Tensor:
        """The heads that share their keys are further rows."""
        rows = self._rounded(by_query).unflatten(1, (by_key.shape[1], -1)).flatten(2, 3)
        return torch.unflatten(rows @ by_key.to(self._wide), 2, (-1, by_query.shape[2])).flatten(1, 2)

    def _for_keys(self, by_score: Tensor, by_query: Tensor) -> Tensor:
        """Sums over the queries. Were both factors regrouped first, the partitioner would lose their split heads."""
        batch, heads = self._given.key.shape[:2]
        product = torch.unflatten(self._rounded(by_score).mT @ self._rounded(by_query), 1, (heads, -1)).sum(2)
        return product if len(product) == batch else product.sum(0, keepdim=True)

    def _scores(self, query: Tensor, key: Tensor, at: Positions, seen: Tensor) -> tuple[Tensor, Tensor]:
        """Before the user's functions, and after."""
        plain = self._product(query, key.mT) * self._given.scale
        changed = on_tile(lambda *each: self._score(*each, *self._given.score_captures), [plain], at)
        return plain, torch.where(seen, changed.to(self._wide), -math.inf)

    def forward(self) -> list[Tensor]:
        """Returns the result, and each query's logsumexp and largest score."""
        tiles = self._tiles

        def visit_row(nothing: Any, parts: Sequence[Tensor], row: Row) -> tuple[Any, list[Tensor]]:
            (query,) = parts

            def visit(state: tuple[Tensor, ...], column: Tensor) -> tuple[Tensor, ...]:
                before, total, weighted = state
                key, value = tiles.keys.of(self._keys, column), tiles.keys.of(self._values, column)
                _, scores = self._scores(query, key, *tiles.at(row.number, column))
                largest = before.maximum(scores.amax(-1, keepdim=True))
                shift = _finite(largest)
                weights, decay = (scores - shift).exp(), (before - shift).exp()
                total = total * decay + weights.sum(-1, keepdim=True)
                return largest, total, weighted * decay + self._product(weights, value.to(self._narrow))

            zeros = query.new_zeros((*query.shape[:3], 1), dtype=self._wide)
            weighted = query.new_zeros((*query.shape[:3], self._values.shape[-1]), dtype=self._wide)
            largest, total, weighted = row.fold(visit, (zeros - math.inf, zeros, weighted))
            result = (weighted / torch.where(total == 0, 1, total)).to(self._narrow)
            return nothing, [result, (largest + total.log())[..., 0] / _LN_2, largest[..., 0] / _LN_2]

        return tiles.sweep(visit_row, (), [self._given.query])[1]

    def backward(
        self,
        gradient: ScoreGradient,
        result: Tensor,
        logsumexp: Tensor,
        of_result: Tensor,
        of_logsumexp: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, dict[int, Tensor]]:
        """Returns the gradients of the query, key and value, and of captured tensors by their positions."""
        tiles, given = self._tiles, self._given

        def visit_row(totals: Any, parts: Sequence[Tensor], row: Row) -> tuple[Any, list[Tensor]]:
            query, grad, shift, mean = parts

            def visit(state: Any, column: Tensor) -> Any:
                of_query, (of_keys, of_values, of_captures) = state
                key, value = tiles.keys.of(self._keys, column), tiles.keys.of(self._values, column)
                at, seen = tiles.at(row.number, column)
                plain, scores = self._scores(query, key, at, seen)
                weights = (scores - shift).exp()
                of_changed = weights * (self._product(grad, value.mT) - mean)
                of_plain, terms = gradient(plain, at, of_changed, given.score_captures)
                of_plain = torch.where(seen, of_plain * given.scale, 0)
                of_captures = list(of_captures)
                for i, own in enumerate(terms):
                    for term in own:
                        of_captures[i] = add_term(of_captures[i], term, seen)
                of_keys = tiles.keys.add(of_keys, column, self._for_keys(of_plain, query))
                of_values = tiles.keys.add(of_values, column, self._for_keys(weights, grad))
                return of_query + self._product(of_plain, key), (of_keys, of_values, of_captures)

            of_query, totals = row.fold(visit, (self._zeros(query), totals))
            return totals, [of_query.to(self._narrow)]

        mean = (result.to(self._wide) * of_result.to(self._wide)).sum(-1) - of_logsumexp / _LN_2
        by_query = [given.query, of_result, _finite(logsumexp * _LN_2)[..., None], mean[..., None]]
        receivers = [given.score_captures[i] for i in gradient.receivers]
        zeros = self._zeros(self._keys), self._zeros(self._values), list(map(self._zeros, receivers))
        (of_keys, of_values, of_captures), (of_query,) = tiles.sweep(visit_row, zeros, by_query)
        return (
            of_query,
            tiles.keys.join(of_keys).to(given.key.dtype),
            tiles.keys.join(of_values).to(given.value.dtype),
            {
                i: x.to(given.score_captures[i].dtype)
                for i, x in zip(gradient.receivers, of_captures, strict=True)
            },
        )

    def _zeros(self, like: Tensor) -> Tensor:
        dtype = torch.float64 if like.dtype == torch.float64 else self._wide
        return self._given.query.new_zeros(like.shape, dtype=dtype)


def _finite(shift: Tensor) -> Tensor:
    """A query that sees no key then has weights of 0, and not NaN."""
    return torch.where(shift == -math.inf, 0, shift)
