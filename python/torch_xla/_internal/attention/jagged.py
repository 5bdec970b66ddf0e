"""`scaled_dot_product_attention` over jagged nested tensors, as attention over their packed values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_xla._internal.attention.packing import Spans, key_ranges, moved

_BAD_OFFSETS = (
    "scaled_dot_product_attention was given jagged tensors whose offsets fall, whose sequences overlap or pass the "
    "end, or whose keys and values differ in length"
)


def attention(
    elsewhere: Callable[..., Tensor],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch itself serves other devices, and tensors whose ragged axis is a second batch."""
    from torch.nested._internal import nested_tensor, sdpa

    if query.device.type != "xla" or not query.is_nested or (query.dim() > 3 and query._ragged_idx == 1):
        return elsewhere(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    query, key, value, attn_mask = sdpa._autocast(query, key, value, attn_mask)
    sdpa._validate_sdpa_input(query, key, value, attn_mask, dropout_p, is_causal, scale)
    _check(query, key, value, enable_gqa)
    # Autograd's formulas know nested tensors whose first axis is the ragged one.
    packed = [
        x.values()[:, None] if x.dim() == 3 else x.transpose(1, 2).values() for x in (query, key, value)
    ]
    queries, keys, values = (Spans.of(x.offsets(), x.lengths()) for x in (query, key, value))
    are_bad = queries.are_outside(len(packed[0])) | keys.are_outside(len(packed[1]))
    are_bad |= values.are_outside(len(packed[2])) | (keys.ends - keys.starts != values.ends - values.starts)
    if query.lengths() is not None:
        packed[0] = moved(packed[0], queries, queries, len(packed[0]))
    if key.lengths() is not None or value.lengths() is not None:
        count = len(packed[1])
        packed[1:] = moved(packed[1], keys, keys, count), moved(packed[2], values, keys, count)
    ranges = key_ranges(len(packed[0]), queries, keys, right=0 if is_causal else None, aligns_ends=False)
    ranges = torch.ops.lazuli.checked(ranges, are_bad, _BAD_OFFSETS)
    by_head = (x.transpose(0, 1)[None] for x in packed)
    result, _ = torch.ops.lazuli.attention(
        *by_head, key_ranges=ranges[None], dropout_p=dropout_p, scale=scale
    )
    rows = result[0, 0] if query.dim() == 3 else result[0].transpose(0, 1).contiguous()
    nested: Tensor = nested_tensor.nested_view_from_values_offsets_lengths(
        rows, query.offsets(), query.lengths(), 1, query._maybe_min_seqlen, query._maybe_max_seqlen
    )
    return nested if query.dim() == 3 else nested.transpose(1, 2)


def _check(query: Any, key: Any, value: Any, enable_gqa: bool) -> None:
    shapes = f"{list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
    if not query.dim() == key.dim() == value.dim() == query._ragged_idx + 2 <= 4:
        raise ValueError(
            "scaled_dot_product_attention: expected jagged tensors of [batch, heads, positions, features], or without "
            f"the heads, whose positions are ragged, but got {shapes}"
        )
    heads, key_heads, value_heads = (x.shape[1] if x.dim() == 4 else 1 for x in (query, key, value))
    has_gaps = key.lengths() is not None or value.lengths() is not None
    if (
        not query.shape[0] == key.shape[0] == value.shape[0]
        or query.shape[-1] != key.shape[-1]
        or key_heads != value_heads
        or (heads % key_heads if enable_gqa else key_heads not in (1, heads))
        or (not has_gaps and key._values.shape[-2] != value._values.shape[-2])
    ):
        raise ValueError(
            f"scaled_dot_product_attention: a jagged query, key and value of {shapes} do not fit; they need the same "
            "batch, the same heads unless enable_gqa is set, a key with the query's features, and a value for each key"
        )
