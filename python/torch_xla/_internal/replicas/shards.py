"""How sharded training divides a tensor among ranks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_xla._internal.replicas.primitives import Group


def stacked_shards(tensor: Tensor, count: int, keep_rows: bool = False) -> Tensor:
    """The tensor, flattened unless `keep_rows`, padded with zeros and cut into `count` equal shards."""
    rows = tensor if keep_rows and tensor.dim() > 0 else tensor.reshape(-1)
    per_shard = -(-len(rows) // count)
    if missing := per_shard * count - len(rows):
        rows = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
    return torch.unflatten(rows, 0, (count, per_shard))


def from_shards(stacked: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `stacked_shards`."""
    return stacked.reshape(-1)[: math.prod(shape)].view(shape)


@torch.no_grad()
def norm_of_whole(grads: Sequence[Tensor], norm_type: float, group: Group) -> Tensor:
    """The total norm of gradients of which each rank has a part."""
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, but got {norm_type}")
    if not grads:
        return torch.tensor(0.0)
    wide = torch.promote_types(grads[0].dtype, torch.float32)
    own = torch.nn.utils.get_total_norm([grad.to(wide) for grad in grads], norm_type)
    norm: Tensor = torch.linalg.vector_norm(group.all_gather([own])[0], norm_type)
    return norm


@torch.no_grad()
def clip_sharded_(grads: Sequence[Tensor], max_norm: float, norm_type: float, group: Group) -> Tensor:
    """`clip_grad_norm_` for gradients of which each rank has a part. Returns the norm of the whole."""
    norm = norm_of_whole(grads, norm_type, group)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for grad in grads:
        grad.mul_(factor)
    return norm
