"""Reshapes and slices. The device reads a view by its strides, in a form that changes with coincidences of sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla._internal.export import formulas
from torch_xla._internal.export.formulas import Formula, apply
from torch_xla._internal.export.polymorphic.symbolic import Number
from torch_xla._internal.export.polymorphic.writer import Array, ArrayType, Writer

aten = torch.ops.aten

_TO_THE_END = 2**62


class Views:
    """Each method takes the types that PyTorch gave the results, and then the operator's arguments.

    PyTorch worked those types out for sizes of 2 and more, so `require` is told when they are right.
    """

    def __init__(self, writer: Writer, require: Callable[[Formula], None]) -> None:
        self._writer, self._require = writer, require

    def same(self, types: Sequence[ArrayType], x: Array, *_: Any, **__: Any) -> list[Array]:
        return [x]

    def reshape(self, types: Sequence[ArrayType], x: Array, *_: Any, **__: Any) -> list[Array]:
        self._require(apply("==", formulas.product(x.type.shape), formulas.product(types[0].shape)))
        return [x if x.type == types[0] else self._writer.emit("stablehlo.reshape", [x], types[0])]

    def squeeze(
        self, types: Sequence[ArrayType], x: Array, dim: int | list[int] | None = None
    ) -> list[Array]:
        shape = x.type.shape
        for axis in range(len(shape)) if dim is None or not shape else [dim] if isinstance(dim, int) else dim:
            if not isinstance(shape[axis], int):
                self._require(apply("!=", shape[axis], 1))
        return self.reshape(types, x)

    def slice(
        self,
        types: Sequence[ArrayType],
        x: Array,
        dim: int = 0,
        start: Any = None,
        end: Any = None,
        step: Any = 1,
    ) -> list[Array]:
        size, step = x.type.shape[dim], _formula(step)
        first = _clamped(0 if start is None else _formula(start), size)
        limit = _clamped(_TO_THE_END if end is None else _formula(end), size)
        length = apply("//", apply("+", apply("max", apply("-", limit, first), 0), apply("-", step, 1)), step)
        self._require(apply("==", length, types[0].shape[dim]))
        return [self._part(x, dim, first, types[0].shape[dim], step)]

    def select(self, types: Sequence[ArrayType], x: Array, dim: int, index: Any) -> list[Array]:
        size = x.type.shape[dim]
        position = _wrapped(_formula(index), size)
        self._require(apply("and", apply("<=", 0, position), apply("<", position, size)))
        return self.reshape(types, self._part(x, dim, position, 1))

    def split(self, types: Sequence[ArrayType], x: Array, split_size: Any, dim: int = 0) -> list[Array]:
        """The number of parts is fixed, and so is no longer right for every size."""
        size, before_last = x.type.shape[dim], apply("*", len(types) - 1, _formula(split_size))
        if len(types) > 1:
            self._require(apply("<", before_last, size))
        self._require(apply("<=", size, apply("+", before_last, _formula(split_size))))
        return self.split_with_sizes(types, x, (), dim)

    def split_with_sizes(
        self, types: Sequence[ArrayType], x: Array, split_sizes: Any, dim: int = 0
    ) -> list[Array]:
        parts: list[Array] = []
        start: Formula = 0
        for each in types:
            parts.append(self._part(x, dim, start, each.shape[dim]))
            start = apply("+", start, each.shape[dim])
        self._require(apply("==", start, x.type.shape[dim]))
        return parts

    def _part(self, x: Array, axis: int, start: Formula, length: Formula, step: Formula = 1) -> Array:
        def at_axis(others: Sequence[Formula], entry: Formula) -> tuple[Formula, ...]:
            return tuple(entry if i == axis % len(others) else each for i, each in enumerate(others))

        shape = x.type.shape
        if (start, length, step) == (0, shape[axis], 1):
            return x
        limit = apply("+", start, apply("*", length, step))
        lists = {
            "start_indices": at_axis([0] * len(shape), start),
            "limit_indices": at_axis(shape, limit if step == 1 else apply("min", limit, shape[axis])),
            "strides": at_axis([1] * len(shape), step),
        }
        attributes = ", ".join(self._writer.listed(name, entries) for name, entries in lists.items())
        return self._writer.emit(
            "stablehlo.slice", [x], ArrayType(at_axis(shape, length), x.type.dtype), attributes
        )


def _formula(argument: Number | int) -> Formula:
    return argument.formula if isinstance(argument, Number) else argument


def _wrapped(index: Formula, size: Formula) -> Formula:
    if isinstance(index, int):
        return apply("+", size, index) if index < 0 else index
    return apply("if", apply("<", index, 0), apply("+", size, index), index)


def _clamped(index: Formula, size: Formula) -> Formula:
    if isinstance(index, int) and not 0 < abs(index) < _TO_THE_END:
        return size if index > 0 else 0
    return apply("min", apply("max", _wrapped(index, size), 0), size)


RULES: dict[Any, Callable[..., list[Array]]] = {
    **dict.fromkeys((aten.alias.default, aten.clone.default, aten.detach.default), Views.same),
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default), Views.reshape),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), Views.squeeze),
    aten.slice.Tensor: Views.slice,
    aten.select.int: Views.select,
    aten.split.Tensor: Views.split,
    aten.split_with_sizes.default: Views.split_with_sizes,
}
