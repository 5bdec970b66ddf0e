"""PyTorch's symbolic numbers as formulas."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from torch_xla._internal.export import formulas
from torch_xla._internal.export.formulas import Formula, apply

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the names of SymPy's classes, and of those that PyTorch adds.
_OPERATIONS = {
    "Add": "+",
    "Mul": "*",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "Pow": "**",
    "PowByNatural": "**",
    "FloatPow": "**",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    "ToFloat": "float",
    "TruncToInt": "trunc",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "RoundToInt": "round",
}
_MIRRORED = {"StrictGreaterThan": "<", "GreaterThan": "<="}
_CHAINS = ("+", "*", "max", "min", "and", "or")
# With a larger denominator, a product of doubles may be rounded.
_LARGEST_EXACT_DENOMINATOR = 1 << 20


class NotPolymorphicError(Exception):
    """Says why something has no one form for all sizes."""


@dataclasses.dataclass(frozen=True)
class Number:
    """An operator's argument that depends on dynamic dimensions."""

    formula: Formula


class Symbols:
    """The symbols of one of PyTorch's shape environments, by the names of their dimensions."""

    def __init__(self, names: Mapping[Any, str]) -> None:
        self._known: dict[Any, Formula] = dict(names)

    def of(self, number: Any) -> Formula:
        return self.of_expression(number.node.expr) if isinstance(number, SYMBOLIC) else number

    def shape(self, tensor: torch.Tensor) -> tuple[Formula, ...]:
        return tuple(map(self.of, tensor.shape))

    def of_expression(self, expression: Any) -> Formula:
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression not in self._known:
            self._known[expression] = self._translate(expression)
        return self._known[expression]

    def _translate(self, expression: Any) -> Formula:
        kind = type(expression).__name__.removeprefix("OpaqueUnaryFn_")
        if expression.is_Symbol:
            raise NotPolymorphicError("a size or number depends on the values in a tensor")
        if kind in ("BooleanTrue", "BooleanFalse"):
            return bool(expression)
        if kind == "Piecewise":
            *cases, (result, _) = (map(self.of_expression, pair) for pair in expression.args)
            for value, condition in reversed(cases):
                result = apply("if", condition, value, result)
            return result
        operands = [self.of_expression(each) for each in expression.args]
        if kind == "Identity":
            return operands[0]
        if kind in _MIRRORED:
            return apply(_MIRRORED[kind], *reversed(operands))
        # SymPy puts a sum's constant first.
        return combine(_OPERATIONS.get(kind, kind.lower()), operands[::-1] if kind == "Add" else operands)


def combine(operation: str, operands: list[Formula]) -> Formula:
    """Stays with integers where that is exact, since compilers fold no other arithmetic into shapes."""
    if not formulas.is_operation(operation):
        raise NotPolymorphicError(f"it computes {operation} of a dynamic size")
    if operation in _CHAINS:
        return formulas.fold(operation, operands)
    if operation == "**" and isinstance(operands[1], int) and operands[1] > 0:
        return formulas.product([operands[0]] * operands[1])
    if operation in ("floor", "ceil", "trunc") and (ratio := _as_quotient(operands[0])):
        above, below = ratio
        down = apply("//", above, below)
        up = apply("-", 0, apply("//", apply("-", 0, above), below))
        if operation == "floor" or below == 1:
            return down
        return up if operation == "ceil" else apply("if", apply("<", down, 0), up, down)
    return apply(operation, *operands)


def _as_quotient(formula: Formula) -> tuple[Formula, Formula] | None:
    """One rounded division does not cross an integer, so it may come last."""
    if not isinstance(formula, tuple) or formula[0] != "/":
        return _as_fraction(formula)
    first, second = map(_as_fraction, formula[1:])
    return first and second and (apply("*", first[0], second[1]), apply("*", first[1], second[0]))


def _as_fraction(formula: Formula) -> tuple[Formula, int] | None:
    """For arithmetic that rounds nothing."""
    match formula:
        case float():
            above, below = formula.as_integer_ratio()
            return (above, below) if below <= _LARGEST_EXACT_DENOMINATOR else None
        case _ if not formulas.has_floats(formula):
            return formula, 1
        case ("float", operand):
            return _as_fraction(operand)
        case ("+" | "*" as operation, left, right) if (x := _as_fraction(left)) and (
            y := _as_fraction(right)
        ):
            terms = (x[0], y[0]) if operation == "*" else (apply("*", y[1], x[0]), apply("*", x[1], y[0]))
            return apply(operation, *terms), x[1] * y[1]
    return None
