"""Separates nested data into its device tensors, which are a program's inputs, and the rest, which is fixed."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from torch_xla import _XLAC


def is_on_device(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and _XLAC.has_cell(value)


class _Hole:
    def __repr__(self) -> str:
        return "tensor"


_HOLE = _Hole()
_NEVER_NESTED = (Tensor, int, float, type(None))


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """Nested data with holes where its device tensors were."""

    _leaves: list[Any]
    _spec: TreeSpec | None  # None for a flat list, such as a graph's hundreds of inputs.

    @classmethod
    def split(cls, data: Any) -> tuple["Structure", list[Tensor]]:
        is_flat = type(data) is list and all(isinstance(leaf, _NEVER_NESTED) for leaf in data)
        leaves, spec = (data, None) if is_flat else tree_flatten(data)
        holed = [_HOLE if is_on_device(leaf) else leaf for leaf in leaves]
        return cls(holed, spec), [leaf for leaf, kept in zip(leaves, holed, strict=True) if kept is _HOLE]

    def fill(self, tensors: Iterable[Tensor | None]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is _HOLE else leaf for leaf in self._leaves]
        return leaves if self._spec is None else tree_unflatten(leaves, self._spec)

    def tensors_of(self, data: Any) -> list[Tensor] | None:
        """What `data` has in the holes, or None if it differs elsewhere. A dict's keys may be in any order."""
        spec = tree_flatten(self._leaves)[1] if self._spec is None else self._spec
        try:
            pairs = list(zip(self._leaves, spec.flatten_up_to(data), strict=True))
        except ValueError:
            return None
        for own, other in pairs:
            if not (is_on_device(other) if own is _HOLE else _is_same(own, other)):
                return None
        return [other for own, other in pairs if own is _HOLE]

    @property
    def constants(self) -> list[Any]:
        return [leaf for leaf in self._leaves if leaf is not _HOLE]

    @property
    def key(self) -> Hashable:
        """Equal for structures that a function cannot tell apart."""
        return self._spec, *(leaf if leaf is _HOLE else _key_of(leaf) for leaf in self._leaves)

    def __repr__(self) -> str:
        return repr(self._leaves if self._spec is None else tree_unflatten(self._leaves, self._spec))


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and (first == second) is True)


def _key_of(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        if not leaf.is_cpu or (leaf.requires_grad and torch.is_grad_enabled()):
            raise TypeError(
                f"a traced function takes plain xla tensors, and CPU tensors that need no gradient, but got a "
                f"{type(leaf).__name__} on {leaf.device} with requires_grad={leaf.requires_grad}"
            )
        return leaf.dtype, leaf.shape, repr(leaf.tolist())
    if isinstance(leaf, float | complex):
        return repr(leaf)  # NaN is itself, and the two zeros differ.
    if isinstance(leaf, slice):
        return slice, leaf.start, leaf.stop, leaf.step
    if not isinstance(leaf, Hashable):
        raise TypeError(
            "a traced function's arguments must be tensors, hashable values, or lists, tuples and dicts of "
            f"those, but got a {type(leaf).__name__}"
        )
    return type(leaf), leaf
