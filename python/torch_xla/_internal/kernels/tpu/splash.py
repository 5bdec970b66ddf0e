"""JAX's splash attention, padded to its blocks. Its two passes are called apart, so the first is not run again."""

from typing import Any

import jax
from jax import numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as kernels
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

from torch_xla._internal.kernels.splash_options import Options
from torch_xla._internal.kernels.tpu.calling import PADDING, block_within, pad, padded_length


def _kernel(heads: int, length: int, options: Options) -> Any:
    shape = length, length
    mask: Any = masks.CausalMask(shape) if options.causal else masks.FullMask(shape)
    if options.window is not None:
        mask = masks.LocalMask(shape, (options.window, 0 if options.causal else options.window), 0)
    wanted = dict(options.blocks)
    sizes: dict[str, Any] = {name: block_within(length, size) for name, size in wanted.items()}
    for major in "block_kv", "block_kv_dkv":
        sizes[f"{major}_compute"] = block_within(sizes[major], wanted[f"{major}_compute"])
    if options.fuses_backward:
        del sizes["block_q_dq"], sizes["block_kv_dq"]
    sizes |= {
        f"{name}_layout": kernels.QKVLayout[layout]
        for name, layout in zip("qkv", options.layouts, strict=True)
    }
    return kernels.make_splash_mha_single_device(
        masks.MultiHeadMask([mask] * heads),
        block_sizes=kernels.BlockSizes(use_fused_bwd_kernel=options.fuses_backward, **sizes),
        attn_logits_soft_cap=options.soft_cap,
        save_residuals=True,
    )


def _padded(q: Any, k: Any, v: Any, ids: Any, options: Options) -> tuple[Any, ...]:
    length = padded_length(q.shape[2])
    if ids is None and length > q.shape[2] and not options.causal:
        ids = jnp.zeros((len(q), q.shape[2]), jnp.int32)
    segments = None if ids is None else kernels.SegmentIds(*[pad(ids, length, value=PADDING)] * 2)
    return *(pad(x, length, x.shape[3]) for x in (q, k, v)), segments


def forward(q: Any, k: Any, v: Any, ids: Any, options: Options) -> tuple[Any, Any]:
    """The result, and the logsumexp of each query's scores."""
    kernel = _kernel(q.shape[1], padded_length(q.shape[2]), options)
    result, (logsumexp,) = jax.vmap(kernel)(*_padded(q, k, v, ids, options))
    return result[:, :, : q.shape[2]], logsumexp[:, :, : q.shape[2]]


def backward(
    grad: Any, result: Any, logsumexp: Any, q: Any, k: Any, v: Any, ids: Any, options: Options
) -> list[Any]:
    length = padded_length(q.shape[2])
    kernel = _kernel(q.shape[1], length, options)
    names = (
        "mask_value",
        "is_mqa",
        "block_sizes",
        "residual_checkpoint_name",
        "mask_function",
        "attn_logits_soft_cap",
    )

    def of_one_sequence(grad: Any, result: Any, logsumexp: Any, *operands: Any) -> Any:
        residuals: Any = *operands, None, result, logsumexp, kernel.dq_mask_info, kernel.dkv_mask_info
        settings = {name: kernel.kwargs[name] for name in names}
        found = kernels._splash_attention_bwd(
            save_residuals=False, interpret=False, res=residuals, do=grad, **settings
        )
        return found[3:6]

    grad, result = (pad(x, length, x.shape[3]) for x in (grad, result))
    grads = jax.vmap(of_one_sequence)(grad, result, pad(logsumexp, length), *_padded(q, k, v, ids, options))
    return [each[:, :, : q.shape[2]] for each in grads]
