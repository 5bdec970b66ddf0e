"""XLA's names for dtypes and shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch


class Type:
    """The dtypes, as strings."""

    PRED = "pred"
    U8, U16, U32, U64 = "u8", "u16", "u32", "u64"
    S8, S16, S32, S64 = "s8", "s16", "s32", "s64"
    F16, BF16, F32, F64 = "f16", "bf16", "f32", "f64"
    C64, C128 = "c64", "c128"


TORCH_DTYPES: dict[str, torch.dtype] = {
    Type.PRED: torch.bool,
    Type.BF16: torch.bfloat16,
    **{
        f"{letter}{bits}": getattr(torch, f"{name}{bits}")
        for letter, name, widths in (
            ("u", "uint", (8, 16, 32, 64)),
            ("s", "int", (8, 16, 32, 64)),
            ("f", "float", (16, 32, 64)),
            ("c", "complex", (64, 128)),
        )
        for bits in widths
    },
}


def to_torch_type(dtype: str | None) -> torch.dtype:
    """Returns PyTorch's dtype for a `Type`, and float32 for none."""
    if dtype is not None and dtype not in TORCH_DTYPES:
        raise ValueError(f"expected one of {', '.join(TORCH_DTYPES)}, but got {dtype!r}")
    return TORCH_DTYPES[dtype or Type.F32]


def from_torch_type(dtype: torch.dtype) -> str:
    """Returns the `Type` for PyTorch's dtype."""
    return {value: name for name, value in TORCH_DTYPES.items()}[dtype]


@dataclasses.dataclass(frozen=True)
class Shape:
    """An array's dtype and sizes, as a dict with the keys `type` and `sizes`, or a tuple of such shapes."""

    shape: Any

    @classmethod
    def create(
        cls, dtype: str, sizes: Sequence[int], dynamic_dimensions: Sequence[bool] | None = None
    ) -> Shape:
        if any(dynamic_dimensions or ()):
            raise NotImplementedError("a shape cannot have dynamic dimensions")
        to_torch_type(dtype)
        return cls({"type": dtype, "sizes": tuple(sizes)})

    def is_tuple(self) -> bool:
        return not isinstance(self.shape, dict)

    def tuple_size(self) -> int:
        return len(self._part(is_tuple=True))

    def tuple_shape(self, index: int) -> Shape:
        return Shape(self._part(is_tuple=True)[index])

    @property
    def dtype(self) -> str:
        return str(self._part(is_tuple=False)["type"])

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self._part(is_tuple=False)["sizes"])

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def is_dynamic(self) -> bool:
        return any(self.dynamic_dimensions)

    @property
    def dynamic_dimensions(self) -> tuple[bool, ...]:
        return (False,) * self.rank

    def as_scalar(self) -> Shape:
        return Shape.create(self.dtype, ())

    def _part(self, is_tuple: bool) -> Any:
        if self.is_tuple() != is_tuple:
            raise TypeError(
                f"expected the shape of {'a tuple' if is_tuple else 'an array'}, but got {self.shape}"
            )
        return self.shape


def shape_of(value: Any) -> Shape:
    if isinstance(value, torch.Tensor):
        return Shape.create(from_torch_type(value.dtype), value.shape)
    return Shape(tuple(shape_of(part).shape for part in value))
