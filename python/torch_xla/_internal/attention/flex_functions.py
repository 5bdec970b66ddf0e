"""Applies the functions of `flex_attention`, which are written for one score, to a tile of scores."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

aten = torch.ops.aten
# The numbers of a tile's batches, heads, queries and keys.
Positions = tuple[Tensor, Tensor, Tensor, Tensor]

_SCORE_AND_POSITIONS = 5
_SAME_VALUES = (aten._to_copy.default, aten.alias.default, aten.clone.default, aten.detach.default)


def on_tile(function: Callable[..., Any], before: Sequence[Tensor], at: Positions, *after: Tensor) -> Any:
    """Calls `function(*before, *at, *after)` for each element. `before` and `after` have the tile's shape."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    for axis in reversed(range(len(at))):
        mapped = [0 if each == axis else None for each in range(len(at))]
        function = torch.vmap(function, (*[0] * len(before), *mapped, *[0] * len(after)))
    with TransformGetItemToIndex():
        return function(*before, *at, *after)


class Term(NamedTuple):
    """A part of the gradient of a captured tensor: values to add at some of its indices, or to all of it."""

    indices: Sequence[Any]
    values: Any


class ScoreGradient:
    """PyTorch's joint graph of a score function, which gives the gradients of one score and of what was captured.

    That graph scatters each score's share into zeros. Here it gives the shares, so that a tile sums those first.
    """

    def __init__(self, joint: fx.GraphModule) -> None:
        graph = copy.deepcopy(joint.graph)
        output = graph.output_node()
        grads: Any = output.args[0]
        terms = {
            i: [tuple(term) for term in _terms(grad)]
            for i, grad in enumerate(grads[_SCORE_AND_POSITIONS:])
            if grad is not None
        }
        self.receivers = list(terms)
        output.args = (([] if grads[0] is None else [grads[0]], list(terms.values())),)
        graph.set_codegen(fx.graph.CodeGen())
        graph.eliminate_dead_code()
        for node in filter(_is_scatter, graph.nodes):
            node.target = _scattered
        self._graph = fx.GraphModule(joint, graph)

    def __call__(
        self, scores: Tensor, at: Positions, grad: Tensor, captured: Sequence[Any]
    ) -> tuple[Tensor, list[list[Term]]]:
        """Returns the gradient of the scores, and the terms of each receiver."""
        of_scores, terms = on_tile(lambda *each: self._graph(*each, *captured), [scores], at, grad)
        of_scores = of_scores[0] if of_scores else torch.zeros_like(scores)
        return of_scores, [[Term(*term) for term in own] for own in terms]


def _is_scatter(node: fx.Node) -> bool:
    return node.target is torch.ops.flex_lib.zeros_and_scatter.default


def _terms(node: Any) -> Iterator[Term]:
    if node.target in _SAME_VALUES:
        yield from _terms(node.args[0])
    elif node.target is aten.add.Tensor and not node.kwargs and any(map(_is_scatter, node.all_input_nodes)):
        for operand in node.args:
            yield from _terms(operand)
    elif not _is_scatter(node):
        yield Term([], node)
    elif all(index.meta["val"].dim() == 0 for index in node.args[1]):  # `x[i][j]` is `x[i, j]`.
        yield from (Term([*node.args[1], *inner.indices], inner.values) for inner in _terms(node.args[2]))
    else:
        yield Term(list(node.args[1]), node.args[2])


def _scattered(shape: Sequence[int], indices: Sequence[Tensor], values: Tensor) -> Tensor:
    """For a scatter that more is computed from. PyTorch's own sums over the tile under `vmap`, too early."""
    return values.new_zeros(shape).index_put(tuple(indices), values, accumulate=True)


def add_term(total: Tensor, term: Term, seen: Tensor) -> Tensor:
    """Adds the shares of the scores that are `seen`. The others may be NaN."""
    indices, values = term
    values = torch.where(_with_rank(seen, values.dim(), at=4), values.to(total.dtype), 0)
    # `vmap` expands an index along the axes that it does not depend on.
    if alike := [
        axis for axis in range(4) if all(x.stride(axis) == 0 or x.shape[axis] == 1 for x in indices)
    ]:
        values = values.sum(alike, keepdim=True)
    if not indices:
        return total + values[0, 0, 0, 0]
    first = tuple(slice(1 if axis in alike else None) for axis in range(4))
    rank = max(x.dim() for x in indices)
    return total.index_put(tuple(_with_rank(x[first], rank, at=4) for x in indices), values, accumulate=True)


def _with_rank(x: Tensor, rank: int, at: int) -> Tensor:
    return x.reshape(*x.shape[:at], *[1] * (rank - x.dim()), *x.shape[at:])
