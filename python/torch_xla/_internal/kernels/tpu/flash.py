"""JAX's flash attention, padded to its blocks. Its two passes are called apart, so the first is not run again."""

import math
from collections.abc import Mapping
from typing import Any

from jax import numpy as jnp
from jax.experimental.pallas.ops.tpu import flash_attention as kernel

from torch_xla._internal.kernels.tpu.calling import LANES, PADDING, block_within, pad, padded_length, round_up

# Each minor block is a part of a major one, and that of the queries or the keys.
_MAJOR_BLOCKS = {
    "block_q": "queries",
    "block_q_major_dkv": "queries",
    "block_q_dq": "queries",
    "block_k_major": "keys",
    "block_k_major_dkv": "keys",
    "block_k_major_dq": "keys",
}
_MINOR_BLOCKS = {
    "block_k": "block_k_major",
    "block_q_dkv": "block_q_major_dkv",
    "block_k_dkv": "block_k_major_dkv",
    "block_k_dq": "block_k_major_dq",
}


class _Padded:
    """The operands as the kernel takes them, with one batch dimension."""

    def __init__(
        self, q: Any, k: Any, v: Any, bias: Any, q_ids: Any, kv_ids: Any, causal: bool, scale: float
    ) -> None:
        self.batch = math.prod(q.shape[:-3])
        self.queries, self.keys = padded_length(q.shape[-2]), padded_length(k.shape[-2])
        features = max(q.shape[-1], v.shape[-1])
        self.features = features if features <= LANES else round_up(features, LANES)
        # The kernel gives NaN for a block of -inf, so it gets a bias that its own mask can still be added to.
        hidden = float(jnp.finfo(jnp.float32).min) / 4 / max(1.0, scale)
        self.lowest_score = 0.75 * hidden * scale
        if bias is not None:
            bias = jnp.where(bias == -jnp.inf, hidden, jnp.maximum(bias, hidden / 2))
            bias = self.of(bias, self.queries, self.keys)
        if q_ids is None and self.keys > k.shape[-2] and not (causal and q.shape[-2] <= k.shape[-2]):
            q_ids, kv_ids = (jnp.zeros((self.batch, x.shape[-2]), jnp.int32) for x in (q, k))
        segments = None
        if q_ids is not None:
            q_ids, kv_ids = q_ids.reshape(self.batch, -1), kv_ids.reshape(self.batch, -1)
            segments = kernel.SegmentIds(pad(q_ids, self.queries), pad(kv_ids, self.keys, value=PADDING))
        k, v = (self.of(x, self.keys, self.features) for x in (k, v))
        self.operands = self.of(q, self.queries, self.features), k, v, bias, segments

    def of(self, array: Any, *sizes: int, value: float = 0) -> Any:
        """An array with heads before the dimensions that are padded."""
        return pad(array.reshape(self.batch, *array.shape[-1 - len(sizes) :]), *sizes, value=value)

    def blocks(self, wanted: Mapping[str, int]) -> Any:
        sizes = {
            name: block_within(getattr(self, whole), wanted[name]) for name, whole in _MAJOR_BLOCKS.items()
        }
        sizes |= {name: block_within(sizes[major], wanted[name]) for name, major in _MINOR_BLOCKS.items()}
        return kernel.BlockSizes(block_b=math.gcd(self.batch, wanted["block_b"]), **sizes)


def _cut(padded: Any, shape: tuple[int, ...]) -> Any:
    return padded[(..., *map(slice, shape[2 - padded.ndim :]))].reshape(shape)


def forward(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    q_ids: Any,
    kv_ids: Any,
    causal: bool,
    scale: float,
    blocks: Mapping[str, int],
) -> tuple[Any, Any, Any]:
    """The result, and each query's sum of weights and highest score."""
    padded = _Padded(q, k, v, bias, q_ids, kv_ids, causal, scale)
    result, residuals = kernel._flash_attention_fwd(
        *padded.operands, False, causal, scale, padded.blocks(blocks), False
    )
    total, top = (_cut(x, q.shape[:-1]) for x in residuals[-2:])
    result = _cut(result, (*q.shape[:-1], v.shape[-1]))
    if bias is not None or q_ids is not None:
        result = jnp.where(top[..., None] > padded.lowest_score, result, 0)
    return result, total, top


def backward(
    grad: Any,
    result: Any,
    total: Any,
    top: Any,
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    q_ids: Any,
    kv_ids: Any,
    causal: bool,
    scale: float,
    blocks: Mapping[str, int],
) -> list[Any]:
    """The gradients of `q`, `k`, `v`, and any bias."""
    padded = _Padded(q, k, v, bias, q_ids, kv_ids, causal, scale)
    if bias is not None or q_ids is not None:
        grad = jnp.where(top[..., None] > padded.lowest_score, grad, 0)
    grad, result = (padded.of(x, padded.queries, padded.features) for x in (grad, result))
    residuals = (
        *padded.operands,
        result,
        padded.of(total, padded.queries, value=1),
        padded.of(top, padded.queries),
    )
    grads = kernel._flash_attention_bwd(False, causal, scale, padded.blocks(blocks), False, residuals, grad)
    return [_cut(each, x.shape) for each, x in zip(grads, (q, k, v, bias), strict=False) if x is not None]
