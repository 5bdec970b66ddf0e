"""Tensors for recording a program without its data."""

from collections.abc import Sequence

import torch

from torch_xla import _XLAC


def create_placeholder_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns a tensor on the device that has no contents, and takes no memory.

    It can be sharded and computed with. What depends on it is recorded but never run, and raises when read.
    """
    tensor = torch.empty(tuple(shape), dtype=dtype, device="xla")
    _XLAC.make_placeholder(tensor)
    return tensor
