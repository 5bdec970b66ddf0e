"""Brings the operands of flash and splash attention to the dtypes that the kernels take."""

import torch
from torch import Tensor


def as_integers(*ids: Tensor) -> list[Tensor]:
    """Segments' ids as int32, equal where they were equal. Programs often make them with `torch.zeros`."""
    if any(each.is_floating_point() for each in ids):
        return [(each.float() + 0.0).view(torch.int32) for each in ids]  # The sum turns -0.0 into 0.0.
    return [each.int() for each in ids]


def under_autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `scaled_dot_product_attention` casts them."""
    if q.device.type != "xla" or not torch.is_autocast_enabled("xla"):
        return q, k, v
    q, k, v = (x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype("xla")) for x in (q, k, v))
    return q, k, v
