"""With `LAZULI_PALLAS_ATTENTION`, `scaled_dot_product_attention` offers long sequences to the TPU's kernel."""

import torch
from torch import Tensor

_CALLER = "scaled_dot_product_attention"


def register() -> None:
    torch.library.impl("lazuli::pallas_attention", "CompositeImplicitAutograd", _attend)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor | None:
    """Takes tensors of four dimensions. `None` declines them."""
    # These define their operators, which would slow the import of every job.
    from torch_xla._internal.kernels import choice, flash, splitting

    if not choice.wants_kernel(_CALLER, query):
        return None
    scale = query.shape[3] ** -0.5 if scale is None else scale
    if dropout_p:
        obstacle: str | None = "that has no dropout"
    elif mask is not None and (mask.dtype != torch.bool or mask.shape[-3:].numel() != mask.shape[-1]):
        obstacle = "the only mask that it takes is one of bools for each batch and key"
    elif splitting.is_partitioned(query, key, value) and not splitting.has_known_split(query):
        obstacle = "the query is not marked with a sharding, so the kernel could not be split"
    else:
        obstacle = flash.obstacle(query, key, value, None, scale)
    if not choice.is_clear(_CALLER, obstacle):
        return None
    query_ids = key_ids = None
    if mask is not None:
        key_ids = mask.reshape(-1, mask.shape[-1]).expand(len(key), key.shape[2]).int()
        query_ids = key_ids.new_ones(len(query), query.shape[2])
    return flash.on_tpu(query, key, value, None, query_ids, key_ids, is_causal, scale)
