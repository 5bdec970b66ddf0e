"""Reads an exported program's dynamic dimensions, and what `torch.export` assumed of them."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from torch_xla._internal.export.dimensions import Dimension
from torch_xla._internal.export.formulas import Formula, apply, evaluate
from torch_xla._internal.export.polymorphic import stored_guards
from torch_xla._internal.export.polymorphic.symbolic import SYMBOLIC, NotPolymorphicError, Symbols

# PyTorch traces with sizes from here up, and takes the graph to hold for smaller ones too.
SMALLEST_TRACED = 2


@dataclasses.dataclass
class Constraints:
    symbols: Symbols
    dimensions: list[Dimension]
    guards: list[Formula]
    example: dict[str, int]


def is_dynamic(program: ExportedProgram) -> bool:
    return any(_is_symbolic(number) for value in fake_inputs(program) for number in _numbers(value))


def fake_inputs(program: ExportedProgram) -> list[Any]:
    return [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]


def read(program: ExportedProgram, arguments: Sequence[torch.Tensor]) -> Constraints:
    """`arguments` are examples of the graph's inputs that are tensors."""
    if any(map(_is_symbolic, fake_inputs(program))):
        raise NotPolymorphicError("an input that is a number is dynamic, and only a tensor's sizes can be")
    nodes = program.graph.find_nodes(op="placeholder")
    tensors = [node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
    sizes = {
        (argument, axis): size.node
        for argument, node in enumerate(tensors)
        for axis, size in enumerate(node.meta["val"].shape)
        if _is_symbolic(size)
    }
    environment = next(iter(sizes.values())).shape_env
    expressions = {place: node.expr for place, node in sizes.items()}
    origins = _origins(expressions)
    chosen = _chosen_names(environment)
    names = {
        symbol: chosen.get(symbol)
        or (f"{tensors[argument].name}.shape[{axis}]" if (scale, rest) == (1, 0) else str(symbol))
        for symbol, ((argument, axis), scale, rest) in origins.items()
    }
    symbols = Symbols(names)
    dimensions = {
        symbol: Dimension(names[symbol], 0, None, *place, scale, symbols.of_expression(rest))
        for symbol, (place, scale, rest) in origins.items()
    }
    guards = list(guards_of(environment, symbols))
    if not environment.var_to_sources:
        guards += stored_guards.read(program, symbols)
    for expression, bounds in program.range_constraints.items():
        expression = environment.replace(expression)
        if expression.free_symbols and expression.free_symbols <= names.keys():
            # Only in the range of a named dimension that an input has is PyTorch's 2 the user's own choice.
            is_chosen = expression in expressions.values() and expression.free_symbols <= chosen.keys()
            guards += _narrow(dimensions, symbols, expression, bounds, is_chosen)
    example: dict[str, int] = {}
    for each in dimensions.values():
        example[each.name] = evaluate(each.solved(arguments[each.argument].shape[each.axis]), example)
    return Constraints(symbols, list(dimensions.values()), guards, example)


def guards_of(environment: Any, symbols: Symbols) -> Iterator[Formula]:
    assertions = (each for listed in environment.deferred_runtime_asserts.values() for each in listed)
    for guard in (*environment.guards, *assertions):
        # The operator that makes a size of a tensor's values is refused later, by its name.
        if not any(map(environment.is_unbacked_symint, guard.expr.free_symbols)):
            yield symbols.of_expression(environment.replace(guard.expr))


def _numbers(value: Any) -> Sequence[Any]:
    return value.shape if isinstance(value, torch.Tensor) else [value]


def _is_symbolic(number: Any) -> bool:
    return isinstance(number, SYMBOLIC) and bool(number.node.expr.free_symbols)


def _origins(expressions: dict[tuple[int, int], Any]) -> dict[Any, tuple[tuple[int, int], int, Any]]:
    """For each symbol, a place whose size is `scale * symbol + rest`, where the rest has only earlier symbols."""
    found: dict[Any, tuple[tuple[int, int], int, Any]] = {}
    plain_first = sorted(expressions.items(), key=lambda item: not item[1].is_Symbol)
    while unknown := {each for expression in expressions.values() for each in expression.free_symbols} - {
        *found
    }:
        for place, expression in plain_first:
            if len(new := expression.free_symbols & unknown) == 1 and (line := _as_line(expression, *new)):
                found[new.pop()] = place, *line
                break
        else:
            raise NotPolymorphicError(f"the inputs' sizes do not determine {sorted(map(str, unknown))}")
    return found


def _as_line(expression: Any, symbol: Any) -> tuple[int, Any] | None:
    rest, term = expression.as_independent(symbol, as_Add=True)
    scale = term / symbol
    return (int(scale), rest) if scale.is_Integer and scale > 0 else None


def _chosen_names(environment: Any) -> dict[Any, str]:
    """The names that the user gave to `Dim`. A program that was loaded from a file has lost them."""
    names = {}
    for symbol, sources in environment.var_to_sources.items():
        root, spelling = (
            environment.replace(symbol),
            environment.source_name_to_debug_name.get(sources[0].name),
        )
        if spelling and len(root.free_symbols) == 1 and (name := re.search(r"[^\W\d]\w*", spelling)):
            names[next(iter(root.free_symbols))] = name[0]
    return names if len(set(names.values())) == len(names) else {}


def _narrow(
    dimensions: dict[Any, Dimension], symbols: Symbols, expression: Any, bounds: Any, is_chosen: bool
) -> list[Formula]:
    """Applies the expression's bounds to its dimension. Returns them as conditions if it has no single one."""
    low = int(bounds.lower) if bounds.lower.is_Integer else 0
    high = int(bounds.upper) if bounds.upper.is_Integer else None
    if low == SMALLEST_TRACED and expression.is_Symbol and not is_chosen:
        low = 1
    symbol, *others = expression.free_symbols
    if others or (line := _as_line(expression, symbol)) is None:
        formula = symbols.of_expression(expression)
        return [apply("<=", low, formula), *([] if high is None else [apply("<=", formula, high)])]
    dimension, scale, rest = dimensions[symbol], line[0], int(line[1])
    dimension.min = max(dimension.min, -((rest - low) // scale))
    if high is not None and (dimension.max is None or (high - rest) // scale < dimension.max):
        dimension.max = (high - rest) // scale
    return []
