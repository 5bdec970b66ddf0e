"""Attention under the name and arguments of torch_xla's TPU kernel. It runs on every device, and needs no JAX."""

import torch
from torch.nn import functional

from torch_xla.distributed.spmd.marking import mark_sharding_with_gradients
from torch_xla.distributed.spmd.mesh import Mesh, PartitionSpec, mesh_or_global


def flash_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    q_segment_ids: torch.Tensor | None = None,
    kv_segment_ids: torch.Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: torch.Tensor | None = None,
    partition_spec: PartitionSpec | None = None,
    mesh: Mesh | None = None,
) -> torch.Tensor:
    """Returns `softmax((q @ k.mT + ab) * sm_scale) @ v`, computed by `scaled_dot_product_attention`.

    A query that may see no key gives zeros.

    Args:
        q: Of the shape `[batch, heads, queries, features]`. The batch may have several dimensions.
        k: Of the shape `[batch, heads, keys, features]`.
        v: Like `k`.
        causal: Query i sees only the keys up to i.
        q_segment_ids: Of the shape `[batch, queries]`. A query sees only the keys of its own segment.
        kv_segment_ids: Of the shape `[batch, keys]`.
        sm_scale: Note that the default is 1, and not `features ** -0.5`.
        ab: A bias that broadcasts to `[batch, heads, queries, keys]`. It is added before the scaling.
        partition_spec: In SPMD mode, how to shard `q`, `k`, `v`, the result and their gradients.
        mesh: By default the global mesh.
    """
    _check_operands(q, k, v)
    mask = _same_segment(q, k, q_segment_ids, kv_segment_ids)
    if causal and (mask is not None or ab is not None):  # PyTorch takes `is_causal` only without a mask.
        earlier = q.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool).tril()
        mask = earlier if mask is None else mask & earlier
    if ab is not None:
        bias = _scaled_bias(q, k, ab, sm_scale)
        mask = bias if mask is None else torch.where(mask, bias, -torch.inf)

    def sharded(tensor: torch.Tensor) -> torch.Tensor:
        if partition_spec is None:
            return tensor
        return mark_sharding_with_gradients(tensor, mesh_or_global("flash_attention", mesh), partition_spec)

    return sharded(
        functional.scaled_dot_product_attention(
            sharded(q), sharded(k), sharded(v), mask, is_causal=bool(causal) and mask is None, scale=sm_scale
        )
    )


def _check_operands(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    if (
        q.dim() < 3
        or k.shape[:-1] != v.shape[:-1]
        or k.shape != (*q.shape[:-2], *k.shape[-2:-1], q.shape[-1])
    ):
        raise ValueError(
            "flash_attention: expected q of the shape [batch, heads, queries, features], and k and v of the shape "
            f"[batch, heads, keys, features], but got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )


def _same_segment(
    q: torch.Tensor, k: torch.Tensor, q_ids: torch.Tensor | None, kv_ids: torch.Tensor | None
) -> torch.Tensor | None:
    if q_ids is None and kv_ids is None:
        return None
    if q_ids is None or kv_ids is None:
        raise ValueError("flash_attention: give both q_segment_ids and kv_segment_ids, or neither")
    for name, ids, operand in ("q_segment_ids", q_ids, q), ("kv_segment_ids", kv_ids, k):
        if ids.shape != (expected := (*operand.shape[:-3], operand.shape[-2])):
            raise ValueError(
                f"flash_attention: expected {name} of the shape {list(expected)}, but got {list(ids.shape)}"
            )
    return q_ids[..., None, :, None] == kv_ids[..., None, None, :]


def _scaled_bias(q: torch.Tensor, k: torch.Tensor, ab: torch.Tensor, scale: float) -> torch.Tensor:
    scores = (*q.shape[:-1], k.shape[-2])
    sizes = (1,) * (q.dim() - ab.dim()) + tuple(ab.shape)
    if len(sizes) != len(scores) or any(
        size not in (1, full) for size, full in zip(sizes, scores, strict=True)
    ):
        raise ValueError(
            f"flash_attention: ab of the shape {list(ab.shape)} does not broadcast to {list(scores)}"
        )
    if scale != 1 or ab.dtype != q.dtype:
        ab = ab.to(torch.promote_types(q.dtype, torch.float32)) * scale
    return ab.view(sizes)


# The last argument is spelled as in torch_xla's schema.
torch.library.define("xla::flash_attention", "(Tensor q, Tensor k, Tensor v, bool casual=False) -> Tensor")
torch.library.impl("xla::flash_attention", "CompositeImplicitAutograd", flash_attention)
