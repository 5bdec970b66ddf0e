"""Arithmetic on the sizes of dynamic dimensions, as plain data that JSON can hold."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch

# A number, the name of a dimension, or an operation followed by its operands.
Formula: TypeAlias = int | float | str | tuple[Any, ...]

_INFIX: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "/": operator.truediv,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    "and": operator.and_,
    "or": operator.or_,
}
# PyTorch's versions also take its symbolic numbers.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **_INFIX,
    "max": torch.sym_max,
    "min": torch.sym_min,
    "if": torch.sym_ite,
    "not": torch.sym_not,
    "float": torch.sym_float,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "sqrt": math.sqrt,
    "log": math.log,
    "log2": math.log2,
    "exp": math.exp,
}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1}
_GIVE_FLOATS = ("/", "float", "sqrt", "log", "log2", "exp")


def is_operation(name: str) -> bool:
    return name in _OPERATIONS


def apply(operation: str, *operands: Formula) -> Formula:
    """Folds what is known."""
    if all(isinstance(each, int | float) for each in operands):
        return _OPERATIONS[operation](*operands)  # type: ignore[no-any-return]
    if operation in _NEUTRAL and isinstance(operands[1], int) and operands[1] == _NEUTRAL[operation]:
        return operands[0]
    if operation in ("+", "*") and isinstance(operands[0], int) and operands[0] == _NEUTRAL[operation]:
        return operands[1]
    if operation == "+" and isinstance(operands[1], int) and operands[1] < 0:
        return "-", operands[0], -operands[1]
    return (operation, *operands)


def fold(operation: str, operands: Iterable[Formula]) -> Formula:
    first, *rest = operands
    for each in rest:
        first = apply(operation, first, each)
    return first


def product(factors: Iterable[Formula]) -> Formula:
    return fold("*", [1, *factors])


def evaluate(formula: Formula, sizes: Mapping[str, Any]) -> Any:
    if isinstance(formula, tuple):
        return _OPERATIONS[formula[0]](*[evaluate(each, sizes) for each in formula[1:]])
    return sizes[formula] if isinstance(formula, str) else formula


def holds(condition: Formula, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(condition, sizes))
    except (ZeroDivisionError, ValueError):
        return False


def substitute(formula: Formula, replacements: Mapping[str, Formula]) -> Formula:
    if isinstance(formula, tuple):
        return (formula[0], *(substitute(each, replacements) for each in formula[1:]))
    return replacements.get(formula, formula) if isinstance(formula, str) else formula


def names_in(formula: Formula) -> set[str]:
    if isinstance(formula, tuple):
        return set().union(*map(names_in, formula[1:]))
    return {formula} if isinstance(formula, str) else set()


def has_floats(formula: Formula) -> bool:
    """Whether any step of it is in floating point."""
    if isinstance(formula, tuple):
        return formula[0] in _GIVE_FLOATS or any(map(has_floats, formula[1:]))
    return isinstance(formula, float)


def spelled(formula: Formula, is_operand: bool = False) -> str:
    """As Python, for a message."""
    if not isinstance(formula, tuple):
        return str(formula)
    operation, *operands = formula
    if operation not in _INFIX:
        return f"{operation}({', '.join(map(spelled, operands))})"
    text = f" {operation} ".join(spelled(each, is_operand=True) for each in operands)
    return f"({text})" if is_operand else text


def from_json(data: Any) -> Any:
    """JSON has made lists of the tuples."""
    return tuple(map(from_json, data)) if isinstance(data, list | tuple) else data
