"""What the calls to JAX's kernels share."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import torch
from jax import numpy as jnp

from torch_xla import _XLAC
from torch_xla._internal.device import precision
from torch_xla._internal.interop import jax_calls

LANES = 128
# The segment of the positions that only fill a block.
PADDING = -(2**31)


def record(caller: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The first two arguments are what the kernel multiplies."""
    # Mosaic has no precision between these two, and none at all for 16 bits.
    is_exact = precision.current() != "default" and args[0].dtype == args[1].dtype == torch.float32
    with (
        jax.enable_x64(False),
        jax.default_matmul_precision("highest") if is_exact else contextlib.nullcontext(),
    ):
        call = jax_calls.traced(caller, function, args, kwargs)
    _XLAC.count("PallasKernel")
    return call.record()


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def padded_length(length: int) -> int:
    """A long one gets room for large blocks."""
    return round_up(length, LANES if length <= 32 * LANES else 4 * LANES)


def block_within(whole: int, wanted: int) -> int:
    """The largest whole number of lanes that divides `whole`, and is not above `wanted` if that can be."""
    return max(size for size in range(LANES, max(min(whole, wanted), LANES) + 1, LANES) if whole % size == 0)


def pad(array: Any, *sizes: int, value: float = 0) -> Any:
    """To these sizes of its last dimensions."""
    shape = (*array.shape[: array.ndim - len(sizes)], *sizes)
    widths = [(0, size - have) for size, have in zip(shape, array.shape, strict=True)]
    return array if shape == array.shape else jnp.pad(array, widths, constant_values=value)
