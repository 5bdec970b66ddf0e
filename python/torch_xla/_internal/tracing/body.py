"""How a traced function's operands and results are arranged, and how it runs once or in a loop."""

import dataclasses
import enum
from collections.abc import Sequence

from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.tracing.trace import Captured


class Saving(enum.Enum):
    """What an iteration keeps for its backward pass. From its carry alone, that runs the iteration again."""

    ALL = enum.auto()
    CARRY = enum.auto()
    CARRY_ON_HOST = enum.auto()


@dataclasses.dataclass(frozen=True)
class Roles:
    """A loop's first operands are carried, the next are sliced, and the rest are the same in every iteration.

    Its first results are the next carried values, and the rest are stacked. A call has neither kind of operand.
    """

    carried: int = 0
    sliced: int = 0

    @property
    def varying(self) -> int:
        return self.carried + self.sliced

    def run(
        self,
        body: Captured,
        operands: Sequence[Tensor],
        length: int | None,
        reverse: bool = False,
        offloaded: int = 0,
    ) -> list[Tensor]:
        """A loop of `length` iterations, or a call if that is None. A loop's last results may be offloaded."""
        if length is None:
            return body.call(operands)
        carried, sliced = operands[: self.carried], operands[self.carried : self.varying]
        rest = [*operands[self.varying :], *body.constants]
        return _XLAC.scan(body.function, carried, sliced, rest, length, reverse, offloaded)
