"""StableHLO of fixed shapes, with holes where its numbers depend on dynamic dimensions.

`${3}` stands for the fourth of a list of numbers, and `${3:f32}` for a constant of that type.
"""

import re
from collections.abc import Sequence

import numpy as np

HOLE = re.compile(r"\$\{(\d+)(?::(\w+))?\}")
FLOATS = {"f32": ">f4", "f64": ">f8"}

_STRING_OR_HOLE = re.compile(rf'"(?:[^"\\]|\\.)*"|{HOLE.pattern}')


def literal(number: float, dtype: str | None) -> str:
    """As our printer spells it."""
    if dtype not in FLOATS:
        return str(int(number))
    return "0x" + np.array(number, FLOATS[dtype]).tobytes().hex().upper()


def has_holes(text: str) -> bool:
    return any(match[1] for match in _STRING_OR_HOLE.finditer(text))


def fill(template: str, numbers: Sequence[float]) -> str:
    return _STRING_OR_HOLE.sub(
        lambda match: literal(numbers[int(match[1])], match[2]) if match[1] else match[0], template
    )
