"""Collects the operations of a template, and the formulas of its holes."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import torch

from torch_xla import _XLAC
from torch_xla._internal.export import formulas, template
from torch_xla._internal.export.formulas import Formula
from torch_xla._internal.export.polymorphic.operations import Operation, Value, tensor_type
from torch_xla._internal.export.polymorphic.symbolic import NotPolymorphicError


@dataclasses.dataclass(frozen=True)
class ArrayType:
    shape: tuple[Formula, ...]
    dtype: torch.dtype

    def at(self, sizes: Mapping[str, int]) -> tuple[list[int], torch.dtype]:
        return [formulas.evaluate(dim, sizes) for dim in self.shape], self.dtype


@dataclasses.dataclass(frozen=True)
class Array:
    """What stands for a tensor of the program."""

    value: Value
    type: ArrayType


class Writer:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.numbers: list[Formula] = []
        # Tensors that operators made on the host, and the parameters that stand for them.
        self.constants: list[tuple[torch.Tensor, Array]] = []
        self._positions: dict[str, int] = {}
        self._names = itertools.count()

    def hole(self, formula: Formula, constant_of: str | None = None) -> str:
        if isinstance(formula, int | float):
            return template.literal(formula, constant_of)
        if constant_of is None and formulas.has_floats(formula):
            raise NotPolymorphicError(
                f"the size {formulas.spelled(formula)} depends on floating-point rounding"
            )
        # By its spelling, since 2 equals 2.0.
        position = self._positions.setdefault(repr(formula), len(self.numbers))
        self.numbers[position : position + 1] = [formula]
        return f"${{{position}:{constant_of}}}" if constant_of else f"${{{position}}}"

    def forget_numbers(self, first: int) -> None:
        """For holes that stay unused, since a call evaluates them all."""
        del self.numbers[first:]
        self._positions = {spelling: i for spelling, i in self._positions.items() if i < first}

    def listed(self, name: str, entries: Sequence[Formula]) -> str:
        return f"{name} = array<i64{': ' if entries else ''}{', '.join(map(self.hole, entries))}>"

    def fresh(self, type: str) -> Value:
        return Value(f"%{next(self._names)}", type)

    def array(self, type: ArrayType) -> Array:
        dtype = Value("", _XLAC.mlir_type([], type.dtype)).dtype
        return Array(self.fresh(tensor_type([self.hole(dim) for dim in type.shape], dtype)), type)

    def constant(self, tensor: torch.Tensor) -> Value:
        self.constants.append((tensor, self.array(ArrayType(tuple(tensor.shape), tensor.dtype))))
        return self.constants[-1][1].value

    def emit(self, name: str, operands: Sequence[Array], type: ArrayType, attributes: str = "") -> Array:
        result = self.array(type)
        self.operations.append(Operation(name, [each.value for each in operands], [result.value], attributes))
        return result
