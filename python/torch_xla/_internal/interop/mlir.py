"""MLIR's syntax for values, and functions from other modules."""

import dataclasses
import functools
import hashlib
import numbers
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from torch_xla import _XLAC

Type = tuple[Sequence[int], torch.dtype]

_STRING_OR_SYMBOL = re.compile(r'@("(?:[^"\\]|\\.)*"|[\w.$-]+)|"(?:[^"\\]|\\.)*"')
_DEFINITION = re.compile(r'^\s*func\.func (?:public |private )?@("(?:[^"\\]|\\.)*"|[\w.$-]+)', re.MULTILINE)
_CUSTOM_CALL = re.compile(
    r'"stablehlo\.custom_call"\(([^)]*)\) {call_target_name = "(?!main")([A-Za-z_][\w.$]*)", '
)
_COMPOSITE = re.compile(r'"stablehlo\.composite"\(([^)]*)\) {name = ("[^"]*"), ')


def types_of(tensors: Iterable[torch.Tensor]) -> list[Type]:
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def spelled(types: Iterable[Type]) -> str:
    """For a message."""
    return (
        "(" + ", ".join(f"{str(dtype).removeprefix('torch.')}{list(shape)}" for shape, dtype in types) + ")"
    )


def row_major(types: Iterable[Type]) -> str:
    """The layouts of a custom call's operands or results."""
    layouts = (
        f"dense<{list(reversed(range(len(shape)))) or ''}> : tensor<{len(shape)}xindex>" for shape, _ in types
    )
    return f"[{', '.join(layouts)}]"


def array(values: Iterable[int]) -> str:
    listed = ", ".join(str(int(value)) for value in values)
    return f"array<i64: {listed}>" if listed else "array<i64>"


def attribute(value: Any) -> str:
    """Numbers, strings, and lists and dicts of those. A list of numbers is a dense tensor."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return _XLAC.mlir_string(value)
    if isinstance(value, numbers.Real):
        return f"{number(value)} : {'i64' if isinstance(value, numbers.Integral) else 'f32'}"
    if isinstance(value, Mapping) and all(isinstance(name, str) and name for name in value):
        return "{" + ", ".join(f"{attribute(name)} = {attribute(each)}" for name, each in value.items()) + "}"
    if not isinstance(value, list | tuple):
        raise ValueError(
            f"an attribute must be a number, a string, or a list or dict of those, but got {value!r}"
        )
    for kind, name in (bool, "i1"), (int, "i64"), (float, "f32"):
        if value and all(type(each) is kind for each in value):
            return f"dense<[{', '.join(map(number, value))}]> : tensor<{len(value)}x{name}>"
    return f"[{', '.join(map(attribute, value))}]"


def number(value: Any) -> str:
    if isinstance(value, numbers.Integral):
        return str(value).lower()
    return "0x" + struct.pack(">f", torch.tensor(value, dtype=torch.float32, device="cpu").item()).hex()


def in_usual_syntax(module: str) -> str:
    """Spells custom calls and composites as MLIR's tools do, and not in our printer's generic form."""
    module = _CUSTOM_CALL.sub(r"stablehlo.custom_call @\2(\1) {", module)
    return _COMPOSITE.sub(r"stablehlo.composite \2 \1 {", module)


@dataclasses.dataclass(frozen=True)
class Imported:
    """A module's functions, under names that no other module has."""

    main: str
    declarations: str

    def call(self, arguments: Sequence[torch.Tensor], results: Sequence[Type]) -> list[torch.Tensor]:
        return _XLAC.record_foreign(
            "func.call", arguments, results, f"callee = {self.main}", (), [self.declarations]
        )


@functools.lru_cache(64)
def import_module(text: str) -> Imported:
    """Takes text that our own printer wrote. It is not parsed, since an export must run without jaxlib."""
    first = _DEFINITION.search(text)
    defined = set(_DEFINITION.findall(text))
    if first is None or "main" not in defined:
        raise ValueError("the StableHLO module has no function named main")
    prefix = "m" + hashlib.sha256(text.encode()).hexdigest()[:16]

    def rename(match: re.Match[str]) -> str:
        name = match[1]
        if name not in defined:
            return match[0]
        return f'@"{prefix}_{name[1:]}' if name.startswith('"') else f"@{prefix}_{name}"

    functions = _DEFINITION.sub(r"func.func private @\1", text[first.start() : text.rindex("}")])
    return Imported(f"@{prefix}_main", _STRING_OR_SYMBOL.sub(rename, functions) + "\n")
