"""Refuses a kernel's bad arguments, alike on every device."""

from collections.abc import Sequence

import torch
from torch import Tensor

# The rows of a TPU's smallest tile.
_SUBLANES = 8


class Checks:
    """A dimension's name stands for the size that it first had."""

    def __init__(self, caller: str) -> None:
        self.caller = caller
        self.sizes: dict[str, int] = {}

    def require(self, holds: object, message: str) -> None:
        if not holds:
            raise ValueError(f"{self.caller}: {message}")

    def shape(self, name: str, tensor: Tensor, *dims: str | int) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.caller}: {name} must be a tensor, but is a {type(tensor).__name__}")
        expected = [self.sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in dims]
        if tensor.dim() != len(dims) or any(
            not isinstance(size, str) and size != actual
            for size, actual in zip(expected, tensor.shape, strict=True)
        ):
            spelled = [
                f"{dim}={self.sizes[dim]}" if dim in self.sizes else str(dim) for dim in map(str, dims)
            ]
            raise ValueError(
                f"{self.caller}: expected {name} of the shape [{', '.join(spelled)}], but got {list(tensor.shape)}"
            )
        self.sizes.update(
            (dim, size) for dim, size in zip(dims, tensor.shape, strict=True) if isinstance(dim, str)
        )

    def floats(self, name: str, tensor: Tensor, *dims: str | int) -> None:
        self.shape(name, tensor, *dims)
        if not tensor.is_floating_point():
            raise TypeError(f"{self.caller}: {name} must have a floating-point dtype, but has {tensor.dtype}")

    def integers(self, name: str, tensor: Tensor, *dims: str | int) -> None:
        self.shape(name, tensor, *dims)
        if tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{self.caller}: {name} must be int32 or int64, but is {tensor.dtype}")

    def one_device(self, **tensors: Tensor) -> None:
        places = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
        self.require(
            len({tensor.device for tensor in tensors.values()}) == 1, f"expected one device, but {places}"
        )

    def positive(self, **numbers: float | None) -> None:
        for name, number in numbers.items():
            self.require(number is None or number > 0, f"{name} must be positive, but is {number}")

    def divides(self, name: str, part: int, whole_name: str, whole: int) -> None:
        if part <= 0 or whole % part:
            self.require(False, f"{name}, {part}, must divide {whole_name}, {whole}")

    def blocks(self, names: Sequence[str], sizes: Sequence[int]) -> None:
        for name, size in zip(names, sizes, strict=True):
            self.require(
                isinstance(size, int) and size > 0 and size % _SUBLANES == 0,
                f"the block size {name} must be a positive multiple of {_SUBLANES}, but is {size!r}",
            )
