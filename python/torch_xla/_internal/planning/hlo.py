"""A compiled program, read from its xla.HloModuleProto. The numbers are the fields' in hlo.proto and xla_data.proto."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator
from typing import Any

from torch_xla._XLAC import Message

# Of xla.PrimitiveType: the name, and the bits of an element.
_TYPES = {
    1: ("pred", 8),
    **{2 + i: (f"s{8 << i}", 8 << i) for i in range(4)},
    **{6 + i: (f"u{8 << i}", 8 << i) for i in range(4)},
    **{10 + i: (f"f{16 << i}", 16 << i) for i in range(3)},
    15: ("c64", 64),
    16: ("bf16", 16),
    17: ("token", 0),
    18: ("c128", 128),
    19: ("f8e5m2", 8),
    20: ("f8e4m3fn", 8),
    21: ("s4", 4),
    22: ("u4", 4),
    24: ("f8e5m2fnuz", 8),
    25: ("f8e4m3fnuz", 8),
    33: ("f8e8m0fnu", 8),
}
_TUPLE = 13
_HIGHEST = 2  # Of xla.PrecisionConfig.Precision.


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str
    dims: tuple[int, ...]
    minor_to_major: tuple[int, ...]
    bytes: int

    @property
    def elements(self) -> int:
        return math.prod(self.dims)


def _arrays(shape: Message) -> Iterator[Array]:
    if (code := shape.number(2)) == _TUPLE:
        for part in shape.messages(4):
            yield from _arrays(part)
    else:
        (dtype, bits), dims = _TYPES.get(code, (f"type{code}", 8)), tuple(shape.numbers(3))
        yield Array(dtype, dims, tuple(shape.message(5).numbers(1)), math.ceil(math.prod(dims) * bits / 8))


class Instruction:
    def __init__(self, proto: Message, module: "Module", earlier: dict[int, "Instruction"]) -> None:
        self._proto, self._module = proto, module
        self.name, self.opcode = proto.data(1).decode(), proto.data(2).decode()
        self.results = list(_arrays(proto.message(3)))  # A tuple's arrays, in turn.
        self.operands = [earlier[identity] for identity in proto.numbers(36)]
        self.users: list[Instruction] = []
        for operand in self.operands:
            operand.users.append(self)

    @property
    def result_bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    @property
    def called(self) -> list["Computation"]:
        return [self._module.computations[identity] for identity in self._proto.numbers(38)]

    @property
    def parameter_number(self) -> int:
        return self._proto.number(9)

    @property
    def custom_call_target(self) -> str:
        return self._proto.data(28).decode()

    @property
    def contracted_dims(self) -> list[int]:
        """Of a dot's left operand."""
        return self._proto.message(30).numbers(1)

    @property
    def kernel_output_dim(self) -> int:
        """Where a convolution's weight has its output features."""
        return self._proto.message(16).number(4)

    @property
    def has_highest_precision(self) -> bool:
        return _HIGHEST in self._proto.message(51).numbers(1)

    @property
    def backend_config(self) -> dict[str, Any]:
        """Empty unless it is JSON, as XLA's own are."""
        try:
            config = json.loads(self._proto.data(43))
        except ValueError:
            return {}
        return config if isinstance(config, dict) else {}


class Computation:
    """Its instructions are in the order of the schedule, if it has one."""

    def __init__(self, proto: Message, module: "Module", schedule: list[int] | None) -> None:
        by_id: dict[int, Instruction] = {}
        for part in proto.messages(2):
            by_id[part.number(35)] = Instruction(part, module, by_id)
        self.instructions = [by_id[identity] for identity in schedule or by_id]
        self.root = by_id[proto.number(6)]

    @functools.cached_property
    def parameters(self) -> list[Instruction]:
        found = (each for each in self.instructions if each.opcode == "parameter")
        return sorted(found, key=lambda each: each.parameter_number)


class Module:
    def __init__(self, proto: Message) -> None:
        schedules = {entry.number(1): entry.message(2).numbers(1) for entry in proto.message(7).messages(1)}
        self.computations = {
            part.number(5): Computation(part, self, schedules.get(part.number(5)))
            for part in proto.messages(3)
        }
        self.entry = self.computations[proto.number(6)]

    def instructions(self) -> list[Instruction]:
        """Those of every computation, fused or not."""
        return [each for computation in self.computations.values() for each in computation.instructions]
