"""MegaBlox's grouped matmuls. The groups lie from the row `start` to the rows `ends`."""

import importlib
from collections.abc import Sequence
from typing import Any

from jax import numpy as jnp
from torch import Tensor

from torch_xla._internal.kernels.tpu.calling import LANES, pad, record, round_up

# The package hides this module behind a function of the same name.
_megablox = importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")
_SUBLANES = 16  # Of bfloat16.


def gmm(
    lhs: Tensor, rhs: Tensor, start: Tensor, ends: Tensor, tiling: Sequence[int] | None, transpose_rhs: bool
) -> Tensor:
    # With two buffers for each operand, these fit the 16 MiB that a kernel gets on every TPU.
    side = 2048 // max(lhs.itemsize, rhs.itemsize)
    tiling = tiling or (min(512, round_up(2 * -(-len(lhs) // len(rhs)), LANES)), side, side)
    product: Tensor = record("gmm", _gmm, lhs, rhs, start, ends, tuple(tiling), transpose_rhs)
    return product


def tgmm(lhs: Tensor, rhs: Tensor, start: Tensor, ends: Tensor, tiling: Sequence[int] | None) -> Tensor:
    product: Tensor = record("tgmm", _tgmm, lhs, rhs, start, ends, tuple(tiling or (512, 512, 512)))
    return product


def _gmm(lhs: Any, rhs: Any, start: Any, ends: Any, tiling: tuple[int, ...], transpose_rhs: bool) -> Any:
    (m, k), n = lhs.shape, rhs.shape[1 if transpose_rhs else 2]
    tiles = _tiles(tiling, m, k, n)
    rows = round_up(m, tiles[0])
    product = _megablox.gmm(
        pad(lhs, rows, k),
        rhs,
        _sizes(start, ends, rows),
        lhs.dtype,
        tiles,
        jnp.int32(1),
        transpose_rhs=transpose_rhs,
    )
    return product[:m]


def _tgmm(lhs: Any, rhs: Any, start: Any, ends: Any, tiling: tuple[int, ...]) -> Any:
    (k, m), n = lhs.shape, rhs.shape[1]
    tiles = _tiles(tiling, m, k, n)
    rows = round_up(m, tiles[0])
    return _megablox.tgmm(
        pad(lhs, rows),
        pad(rhs, rows, n),
        _sizes(start, ends, rows),
        lhs.dtype,
        tiles,
        jnp.int32(1),
        len(ends),
    )


def _tiles(tiling: tuple[int, ...], m: int, k: int, n: int) -> tuple[int, int, int]:
    return (
        round_up(min(tiling[0], m), _SUBLANES),
        min(round_up(tiling[1], LANES), k),
        min(round_up(tiling[2], LANES), n),
    )


def _sizes(start: Any, ends: Any, rows: int) -> Any:
    """With a group before and one after, which the kernel takes for other devices', and so leaves at zero."""
    bounds = jnp.concatenate([start, ends]).clip(0, rows)
    return jnp.diff(bounds, prepend=0, append=rows)
