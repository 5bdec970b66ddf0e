"""Formulas as StableHLO operations on the sizes of `main`'s arguments."""

import math
from collections.abc import Sequence

from torch_xla._internal.export import template
from torch_xla._internal.export.dimensions import Dimension
from torch_xla._internal.export.formulas import Formula
from torch_xla._internal.export.polymorphic.operations import Operation, Value, tensor_type

_ARITHMETIC = {
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "**": "power",
    "max": "maximum",
    "min": "minimum",
    "and": "and",
    "or": "or",
    "not": "not",
}
_ON_FLOATS = {"/": "divide", "sqrt": "sqrt", "log": "log", "exp": "exponential"}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "round": "round_nearest_even"}
_COMPARISONS = {"==": "EQ", "!=": "NE", "<": "LT", "<=": "LE"}
_NARROW_TO_WIDE = ("i1", "i32", "i64", "f64")


class SizeArithmetic:
    """Computes in 64 bits, as Python does, and each value once."""

    def __init__(self, arguments: Sequence[Value], dimensions: Sequence[Dimension]) -> None:
        self.operations: list[Operation] = []
        self._arguments = arguments
        self._dimensions = {each.name: each for each in dimensions}
        self._emitted: dict[object, Value] = {}
        self._places: dict[str, tuple[int, int]] = {}

    def name_of_size(self, argument: int, axis: int) -> str:
        """For use in a formula."""
        name = f"argument {argument}, axis {axis}"
        self._places[name] = argument, axis
        return name

    def is_read_from(self, formula: Formula, argument: int, axis: int) -> bool:
        dimension = self._dimensions.get(formula) if isinstance(formula, str) else None
        return dimension is not None and (dimension.argument, dimension.axis) == (argument, axis)

    def vector(self, entries: Sequence[Formula]) -> Value:
        parts = [self._emit("reshape", [self.scalar(each)], "i64", dims=[1]) for each in entries]
        return self._emit("concatenate", parts, "i64", "dimension = 0 : i64", [len(parts)])

    def in_pairs(self, vector: Value) -> Value:
        return self._emit("reshape", [vector], "i64", dims=[int(vector.dims[0]) // 2, 2])

    def scalar(self, formula: Formula) -> Value:
        if isinstance(formula, tuple):
            return self._apply(formula[0], [self.scalar(each) for each in formula[1:]])
        if not isinstance(formula, str):
            dtype = {bool: "i1", int: "i64", float: "f64"}[type(formula)]
            attributes = f"value = dense<{template.literal(formula, dtype)}> : tensor<{dtype}>"
            return self._emit("constant", [], dtype, attributes)
        if dimension := self._dimensions.get(formula):
            return self.scalar(dimension.solved(self.name_of_size(dimension.argument, dimension.axis)))
        argument, axis = self._places[formula]
        size = self._emit(
            "get_dimension_size", [self._arguments[argument]], "i32", f"dimension = {axis} : i64"
        )
        return self._as(size, "i64")

    def _apply(self, operation: str, operands: list[Value]) -> Value:
        if operation == "if":
            choices = self._alike(operands[1:])
            return self._emit("select", [operands[0], *choices], choices[0].dtype)
        if operation in ("float", "trunc"):
            return self._as(operands[0], "f64" if operation == "float" else "i64")
        if operation in _ROUNDINGS:
            return self._as(self._emit(_ROUNDINGS[operation], [self._as(operands[0], "f64")], "f64"), "i64")
        if operation in _ON_FLOATS:
            return self._emit(_ON_FLOATS[operation], [self._as(each, "f64") for each in operands], "f64")
        if operation == "log2":
            return self._apply("/", [self._apply("log", operands), self.scalar(math.log(2))])
        operands = self._alike(operands)
        if operation in _COMPARISONS:
            direction = f"comparison_direction = #stablehlo<comparison_direction {_COMPARISONS[operation]}>"
            kind = ", compare_type = #stablehlo<comparison_type SIGNED>" if operands[0].dtype == "i64" else ""
            return self._emit("compare", operands, "i1", direction + kind)
        if operation in ("//", "%"):
            return self._divide(*operands)[operation == "%"]
        return self._emit(_ARITHMETIC[operation], operands, operands[0].dtype)

    def _divide(self, x: Value, y: Value) -> tuple[Value, Value]:
        """StableHLO rounds toward zero and Python down. A divisor of 0 must last until the sizes are checked."""
        y = self._apply("if", [self._apply("==", [y, self.scalar(0)]), self.scalar(1), y])
        shifted = self._apply("+", [self._emit("remainder", [x, y], x.dtype), y])
        rest = self._emit("remainder", [shifted, y], x.dtype)
        return self._emit("divide", [self._apply("-", [x, rest]), y], x.dtype), rest

    def _alike(self, values: Sequence[Value]) -> list[Value]:
        widest = max((each.dtype for each in values), key=_NARROW_TO_WIDE.index)
        return [self._as(each, widest) for each in values]

    def _as(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self._emit("convert", [x], dtype)

    def _emit(
        self, name: str, operands: list[Value], dtype: str, attributes: str = "", dims: Sequence[int] = ()
    ) -> Value:
        key = name, *operands, attributes, (type := tensor_type(dims, dtype))
        if key not in self._emitted:
            self._emitted[key] = Value(f"%size{len(self._emitted)}", type)
            self.operations.append(Operation(f"stablehlo.{name}", operands, [self._emitted[key]], attributes))
        return self._emitted[key]
