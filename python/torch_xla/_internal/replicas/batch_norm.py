"""Batch normalisation over the batches of several ranks, which may differ in size, or be empty."""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from torch_xla._internal.replicas import differentiable
from torch_xla._internal.replicas.primitives import Group


def normalize(layer: _BatchNorm, input: Tensor, group: Group) -> Tensor:
    """By the statistics of the group's batches, with one collective in each pass. In training, it tracks them."""
    if input.dim() < 2 or input.shape[1] != layer.num_features:
        raise ValueError(
            f"expected an input of shape [N, {layer.num_features}, ...], but got {list(input.shape)}"
        )
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    per_channel = [-1] + [1] * (x.dim() - 2)
    count, mean, variance = _statistics(x, group)
    if layer.training and layer.track_running_stats:
        _track(layer, mean, variance * count / (count - 1))
    y = (x - mean.view(per_channel)) * (variance + layer.eps).rsqrt().view(per_channel)
    if layer.weight is not None:
        y = y * layer.weight.view(per_channel)
    if layer.bias is not None:
        y = y + layer.bias.view(per_channel)
    return y.to(input.dtype)


def _statistics(x: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
    """Each rank sums its squares around its own mean, since plain squares would lose a small variance."""
    axes, own_count = [0, *range(2, x.dim())], x.numel() // x.shape[1]
    own_mean = x.sum(axes, keepdim=True) / max(own_count, 1)
    own_squares = (x - own_mean).square().sum(axes)
    own = torch.stack([torch.full_like(own_squares, own_count), own_mean.flatten(), own_squares])
    counts, means, squares = differentiable.all_gather(group, [own])[0].unbind(1)
    counts = counts.detach()
    count = counts.sum(0)
    mean = (means * counts).sum(0) / count
    return count, mean, (squares + counts * (means - mean).square()).sum(0) / count


@torch.no_grad()
def _track(layer: _BatchNorm, mean: Tensor, variance: Tensor) -> None:
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    layer.num_batches_tracked += 1
    momentum = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
    layer.running_mean += momentum * (mean - layer.running_mean)
    layer.running_var += momentum * (variance - layer.running_var)
