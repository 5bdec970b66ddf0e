"""All that splash attention takes besides its tensors."""

import ast
import dataclasses
import functools

LAYOUTS = ("HEAD_DIM_MINOR", "SEQ_MINOR")


@dataclasses.dataclass(frozen=True)
class Options:
    causal: bool
    window: int | None  # How far a query sees to either side.
    soft_cap: float | None
    blocks: tuple[tuple[str, int], ...]  # Under JAX's names.
    layouts: tuple[str, ...]  # Of q, k and v.
    fuses_backward: bool

    def to_text(self) -> str:
        """An operator's arguments cannot be Python objects."""
        return repr(dataclasses.astuple(self))


@functools.lru_cache(256)
def from_text(text: str) -> Options:
    return Options(*ast.literal_eval(text))
