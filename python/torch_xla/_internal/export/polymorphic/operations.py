"""StableHLO in MLIR's generic syntax, as our printer writes it: read into operations, and written again."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch_xla._internal.export.polymorphic.symbolic import NotPolymorphicError

_FUNCTION = re.compile(r"func\.func (?:private )?@(\w+)\((.*?)\) -> .*\{")
_HEAD = re.compile(r'(?:(%[^=]*) = )?"([\w.]+)"\(([^)]*)\)(.*)')
_TAIL = re.compile(r"(?:\}\))?(?: \{(.*)\})? : \([^()]*\) -> \(([^()]*)\)(?: loc\(.*\))?")
_PARAMETER = re.compile(r"(%\w+): (tensor<[^ ,)]*>)")
_CALLEE = re.compile(r"callee = @(\w+)")


@dataclasses.dataclass(frozen=True)
class Value:
    name: str
    type: str

    @property
    def dims(self) -> list[str]:
        return self._parts[0]

    @property
    def dtype(self) -> str:
        return self._parts[1]

    @property
    def _parts(self) -> tuple[list[str], str]:
        *dims, dtype = re.split(r"(?<=[\d}?])x", self.type.removeprefix("tensor<").removesuffix(">"))
        return dims, dtype


def tensor_type(dims: Sequence[object], dtype: str) -> str:
    return f"tensor<{''.join(f'{dim}x' for dim in dims)}{dtype}>"


@dataclasses.dataclass
class Operation:
    name: str
    operands: list[Value]
    results: list[Value]
    attributes: str = ""
    regions: list["Block"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Block:
    parameters: list[Value]
    operations: list[Operation]
    returned: list[Value]

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for region in operation.regions:
                yield from region.walk()


def copy_into(
    operations: list[Operation], block: Block, known: Mapping[str, Value], fresh: Callable[[str], Value]
) -> list[Value]:
    """Appends the block's operations, and returns its results.

    `known` has what stands for its parameters and outer values, by name, and `fresh` makes a new value of a type.
    """
    values = dict(known)
    for operation in block.operations:
        regions = []
        for region in operation.regions:
            parameters = {each.name: fresh(each.type) for each in region.parameters}
            inner: list[Operation] = []
            returned = copy_into(inner, region, values | parameters, fresh)
            regions.append(Block(list(parameters.values()), inner, returned))
        results = {each.name: fresh(each.type) for each in operation.results}
        operands = [values[each.name] for each in operation.operands]
        operations.append(
            Operation(operation.name, operands, [*results.values()], operation.attributes, regions)
        )
        values |= results
    return [values[each.name] for each in block.returned]


def by_name(parameters: Sequence[Value], arguments: Sequence[Value]) -> dict[str, Value]:
    return {parameter.name: argument for parameter, argument in zip(parameters, arguments, strict=True)}


def parse(module: str) -> Block:
    """Returns `main`, with the functions that it calls written into it."""
    return _Parser(module).main()


class _Parser:
    def __init__(self, module: str) -> None:
        self._lines = map(str.strip, module.splitlines())
        self._functions: dict[str, Block] = {}
        self._count = 0

    def main(self) -> Block:
        for line in self._lines:
            if match := _FUNCTION.fullmatch(line):
                self._functions[match[1]] = self._block(match[2], {})
        return self._functions["main"]

    def _fresh(self, type: str) -> Value:
        self._count += 1
        return Value(f"%inlined{self._count}", type)

    def _block(self, signature: str, outer: Mapping[str, Value]) -> Block:
        block = Block([Value(*each) for each in _PARAMETER.findall(signature)], [], [])
        values = {**outer, **by_name(block.parameters, block.parameters)}
        while head := _HEAD.fullmatch(next(self._lines)):
            names, name, operand_names, rest = head.groups()
            operands = [values[each] for each in _listed(operand_names)]
            if name in ("func.return", "stablehlo.return"):
                block.returned = operands
                return block
            regions = []
            while rest.endswith("{"):
                regions.append(self._block(next(self._lines), values))
                rest = next(self._lines)
            if not (tail := _TAIL.fullmatch(rest)):
                break
            if name == "func.call" and (callee := _CALLEE.match(tail[1])) and callee[1] in self._functions:
                function = self._functions[callee[1]]
                arguments = by_name(function.parameters, operands)
                results = copy_into(block.operations, function, arguments, self._fresh)
            elif name == "stablehlo.convert" and operands[0].type == tail[2]:
                results = operands
            else:
                results = [Value(*each) for each in zip(_listed(names), _listed(tail[2]), strict=True)]
                block.operations.append(Operation(name, operands, results, tail[1] or "", regions))
            values |= zip(_listed(names), results, strict=True)
        raise NotPolymorphicError("it has StableHLO from another library")


def _listed(text: str | None) -> list[str]:
    return text.split(", ") if text else []


def print_module(main: Block, functions: Mapping[str, Block] | None = None, attributes: str = "") -> str:
    others = "".join(_print_function(f"private @{name}", each) for name, each in (functions or {}).items())
    header = f"attributes {{{attributes}}} " if attributes else ""
    return f"module @lazuli {header}{{\n{others}{_print_function('@main', main)}}}\n"


def _print_function(name: str, block: Block) -> str:
    body = _print_body(block, "func.return")
    return f"func.func {name}({_parameters(block)}) -> ({_types(block.returned)}) {{\n{body}}}\n"


def _print_body(block: Block, terminator: str) -> str:
    return "".join(map(_print_operation, [*block.operations, Operation(terminator, block.returned, [])]))


def _print_operation(operation: Operation) -> str:
    line = f"  {_names(operation.results)} = " if operation.results else "  "
    line += f'"{operation.name}"({_names(operation.operands)})'
    if operation.regions:
        regions = (
            f"{{\n  ^body({_parameters(each)}):\n{_print_body(each, 'stablehlo.return')}  }}"
            for each in operation.regions
        )
        line += f" ({', '.join(regions)})"
    if operation.attributes:
        line += f" {{{operation.attributes}}}"
    return f"{line} : ({_types(operation.operands)}) -> ({_types(operation.results)})\n"


def _parameters(block: Block) -> str:
    return ", ".join(f"{each.name}: {each.type}" for each in block.parameters)


def _names(values: Sequence[Value]) -> str:
    return ", ".join(each.name for each in values)


def _types(values: Sequence[Value]) -> str:
    return ", ".join(each.type for each in values)
