"""Flash attention: JAX's kernel for a TPU where that fits, and PyTorch's attention everywhere else."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_xla._internal.interop import jax_lowering
from torch_xla._internal.kernels import attention_operands, choice, operators, splitting
from torch_xla._internal.kernels.checks import Checks

# Those of torch_xla, under JAX's names.
BLOCKS = {
    "block_q": 512,
    "block_k_major": 512,
    "block_k": 512,
    "block_b": 2,
    "block_q_major_dkv": 512,
    "block_k_major_dkv": 512,
    "block_q_dkv": 512,
    "block_k_dkv": 512,
    "block_q_dq": 1024,
    "block_k_dq": 256,
    "block_k_major_dq": 512,
}


def check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ab: Tensor | None,
    q_ids: Tensor | None,
    kv_ids: Tensor | None,
    blocks: Sequence[int],
) -> None:
    if (
        q.dim() < 3
        or k.shape[:-1] != v.shape[:-1]
        or k.shape != (*q.shape[:-2], *k.shape[-2:-1], q.shape[-1])
    ):
        raise ValueError(
            "flash_attention: expected q of the shape [batch, heads, queries, features], and k and v of the shape "
            f"[batch, heads, keys, features], but got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if (q_ids is None) != (kv_ids is None):
        raise ValueError("flash_attention: give both q_segment_ids and kv_segment_ids, or neither")
    for name, ids, operand in ("q_segment_ids", q_ids, q), ("kv_segment_ids", kv_ids, k):
        if ids is not None and ids.shape != (expected := (*operand.shape[:-3], operand.shape[-2])):
            raise ValueError(
                f"flash_attention: expected {name} of the shape {list(expected)}, but got {list(ids.shape)}"
            )
    scores = (*q.shape[:-1], k.shape[-2])
    if ab is not None and (
        ab.dim() > len(scores)
        or any(size != 1 and size != full for size, full in zip(ab.shape[::-1], scores[::-1], strict=False))
    ):
        raise ValueError(
            f"flash_attention: ab of the shape {list(ab.shape)} does not broadcast to {list(scores)}"
        )
    checks = Checks("flash_attention")
    for name, size in zip(BLOCKS, blocks, strict=True):
        if name == "block_b":
            checks.positive(block_b=size)
        else:
            checks.blocks([name], [size])


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ab: Tensor | None,
    q_ids: Tensor | None,
    kv_ids: Tensor | None,
    causal: bool,
    scale: float,
    blocks: Sequence[int],
    is_marked: bool,
) -> Tensor:
    """`is_marked` says that `q` and the result are marked with a sharding that keeps each head's scores whole."""
    if choice.is_for_tpu(q) and jax_lowering.has_jax():
        unknown_split = not is_marked and splitting.is_partitioned(q, k, v)
        reason = "no partition_spec splits it along only the batch and the heads" if unknown_split else None
        if choice.is_clear("flash_attention", reason or obstacle(q, k, v, ab, scale)):
            return on_tpu(q, k, v, ab, q_ids, kv_ids, causal, scale, blocks)
    return _plain(q, k, v, ab, q_ids, kv_ids, causal, scale)


def _plain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ab: Tensor | None,
    q_ids: Tensor | None,
    kv_ids: Tensor | None,
    causal: bool,
    scale: float,
) -> Tensor:
    mask = None if ab is None else _scaled_bias(q, ab, scale)
    if q_ids is None and not (causal and mask is not None):
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)
    if q.device.type == "xla":
        return _without_a_full_mask(q, k, v, mask, q_ids, kv_ids, causal, scale)
    seen = q.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool)
    seen = seen.tril() if causal else seen
    if q_ids is not None and kv_ids is not None:
        seen = seen & (q_ids[..., None, :, None] == kv_ids[..., None, None, :])
    mask = seen if mask is None else mask.where(seen, -torch.inf)
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def _without_a_full_mask(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    q_ids: Tensor | None,
    kv_ids: Tensor | None,
    causal: bool,
    scale: float,
) -> Tensor:
    batch = q.shape[:-3]

    def with_one_batch(x: Tensor) -> Tensor:
        own = x.shape[len(batch) :]
        return x if len(batch) == 1 else x.expand(*batch, *own).reshape(math.prod(batch), *own)

    if q_ids is not None and kv_ids is not None:
        q_ids, kv_ids = attention_operands.as_integers(q_ids, kv_ids)
    operands = (None if x is None else with_one_batch(x) for x in (q, k, v, bias, q_ids, kv_ids))
    result: Tensor = torch.ops.lazuli.attention(*operands, is_causal=causal, scale=scale)[0]
    return result.reshape(*batch, *result.shape[1:])


def _scaled_bias(q: Tensor, ab: Tensor, scale: float) -> Tensor:
    if scale != 1 or ab.dtype != q.dtype:
        ab = ab.to(torch.promote_types(q.dtype, torch.float32)) * scale
    return ab[(None,) * (q.dim() - ab.dim())]


def obstacle(q: Tensor, k: Tensor, v: Tensor, ab: Tensor | None, scale: float) -> str | None:
    """Why `on_tpu` cannot take these, if it cannot."""
    if not q.dtype == k.dtype == v.dtype:
        return "q, k and v differ in dtype"
    if scale <= 0:
        return "the scale is not positive"
    if ab is not None and ab.shape != (*q.shape[:-1], k.shape[-2]):
        return "that would need the bias in full, and not broadcast"
    return choice.obstacle_in(q, k, v)


def on_tpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ab: Tensor | None = None,
    q_ids: Tensor | None = None,
    kv_ids: Tensor | None = None,
    causal: bool = False,
    scale: float = 1.0,
    blocks: Sequence[int] = tuple(BLOCKS.values()),
) -> Tensor:
    """Records JAX's kernel for `softmax((q @ k.mT + ab) * scale) @ v`, with gradients. `obstacle` must give None.

    `k` and `v` may have fewer heads. Under SPMD it is split along the batch and the heads as its operands are known to
    be, and is otherwise whole on every device.
    """
    jax_lowering.import_jax("the TPU's kernel for attention")
    if k.shape[-3] != q.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], dim=-3) for x in (k, v))
    if ab is not None and ab.dtype != torch.bfloat16:
        ab = ab.float()
    if q_ids is not None and kv_ids is not None:
        q_ids, kv_ids = attention_operands.as_integers(q_ids, kv_ids)
    result: Tensor = torch.ops.lazuli.tpu_flash_attention(q, k, v, ab, q_ids, kv_ids, causal, scale, blocks)[
        0
    ]
    return result


def _lettered(q: Tensor, *others: Tensor | None) -> tuple[str, list[splitting.Lettered]]:
    """The letters of the batch and the heads, and the six operands."""
    heads = "abcdefg"[: q.dim() - 3] + "h"
    return heads, list(zip((q, *others), [f"{heads}__"] * 4 + [f"{heads[:-1]}_"] * 2, strict=True))


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    from torch_xla._internal.kernels.tpu import calling, flash

    *tensors, causal, scale, blocks = arguments
    heads, operands = _lettered(*tensors)
    split = splitting.Split(dict(zip(heads, tensors[0].shape, strict=False)), operands, is_opaque=True)
    options = causal, scale, dict(zip(BLOCKS, blocks, strict=True))
    result, total, top = calling.record("flash_attention", flash.forward, *split.shards(operands), *options)
    return split.join(result, f"{heads}__"), split.join(total, f"{heads}_"), split.join(top, f"{heads}_")


def _forward_like(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, ...]:
    total, top = (q.new_empty(q.shape[:-1], dtype=torch.float32) for _ in range(2))
    return q.new_empty((*q.shape[:-1], v.shape[-1])), total, top


def _backward(grad: Tensor, result: Tensor, total: Tensor, top: Tensor, *arguments: Any) -> list[Tensor]:
    from torch_xla._internal.kernels.tpu import calling, flash

    *tensors, causal, scale, blocks = arguments
    heads, operands = _lettered(*tensors)
    operands[:0] = (grad, f"{heads}__"), (result, f"{heads}__"), (total, f"{heads}_"), (top, f"{heads}_")
    split = splitting.Split(dict(zip(heads, grad.shape, strict=False)), operands, is_opaque=True)
    options = causal, scale, dict(zip(BLOCKS, blocks, strict=True))
    grads = calling.record("flash_attention", flash.backward, *split.shards(operands), *options)
    return [split.join(each, f"{heads}__") for each in grads]


def _backward_like(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[4:8] if x is not None]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(*output[1:])


def _gradients(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    choice.refuse_second_derivative("flash_attention")
    grads = torch.ops.lazuli.tpu_flash_attention_backward(grad, *ctx.saved_tensors, *ctx.options)
    return *grads, *[None] * (9 - len(grads))


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? ab, Tensor? q_ids, Tensor? kv_ids, bool causal, float scale, "
    "int[] blocks"
)
operators.define_composite("lazuli::flash_attention", f"({_ARGUMENTS}, bool is_marked) -> Tensor", attend)
operators.define(
    "lazuli::tpu_flash_attention", f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", _forward, _forward_like
)
operators.define(
    "lazuli::tpu_flash_attention_backward",
    f"(Tensor grad, Tensor result, Tensor total, Tensor top, {_ARGUMENTS}) -> Tensor[]",
    _backward,
    _backward_like,
)
torch.library.register_autograd("lazuli::tpu_flash_attention", _gradients, setup_context=_keep)
