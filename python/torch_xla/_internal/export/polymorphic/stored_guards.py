"""The guards of a program from `torch.export.load`, which has them only as Python source. None of it is run."""

import ast
import re
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_unflatten

from torch_xla._internal.export.formulas import Formula
from torch_xla._internal.export.polymorphic.symbolic import NotPolymorphicError, Symbols, combine

_OPERATIONS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Div: "/",
    ast.Pow: "**",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.And: "and",
    ast.Or: "or",
}
_MIRRORED: dict[type, str] = {ast.Gt: "<", ast.GtE: "<="}


def read(program: ExportedProgram, symbols: Symbols) -> list[Formula]:
    inputs = _inputs_by_path(program)

    def translate(node: ast.expr) -> Formula:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                return combine("-", [0, translate(operand)])
            case ast.UnaryOp(ast.Not(), operand):
                return combine("not", [translate(operand)])
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]) if (
                type(operation) in _OPERATIONS
            ):
                return combine(_OPERATIONS[type(operation)], [translate(left), translate(right)])
            case ast.Compare(left, [operation], [right]) if type(operation) in _MIRRORED:
                return combine(_MIRRORED[type(operation)], [translate(right), translate(left)])
            case ast.BoolOp(operation, operands):
                return combine(_OPERATIONS[type(operation)], list(map(translate, operands)))
            case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int() as axis)) if (
                path := _words(ast.unparse(source))[1:]
            ) in inputs:
                return symbols.of(inputs[path].shape[axis])
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
                return combine(name.removeprefix("_").removeprefix("sym_"), list(map(translate, operands)))
        raise NotPolymorphicError(f"one of the program's guards cannot be read: {ast.unparse(node)}")

    return [translate(ast.parse(guard, mode="eval").body) for guard in program._guards_code]


def _words(path: str) -> tuple[str, ...]:
    """The same for `['args'][0]` as for `args_0`, which is how a signature names it."""
    return tuple(re.findall(r"[^\W_]+", path))


def _inputs_by_path(program: ExportedProgram) -> dict[tuple[str, ...], Any]:
    nodes = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    fakes = [node.meta.get("val") for node, spec in nodes if spec.kind == InputKind.USER_INPUT]
    args, kwargs = tree_unflatten(range(len(fakes)), program.call_spec.in_spec)
    signature = program.module_call_graph[0].signature
    named = dict(zip((signature and signature.forward_arg_names) or (), args, strict=False))
    spellings = {"flat_args": list(range(len(fakes))), "args": args, "kwargs": kwargs, **named, **kwargs}
    return {_words(keystr(path)): fakes[position] for path, position in tree_leaves_with_path(spellings)}
