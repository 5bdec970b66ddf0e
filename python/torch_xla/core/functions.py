"""Collectives for use inside a model. Their gradients are those of the sum of all ranks' losses."""

import torch
from torch import Tensor

from torch_xla._internal.replicas import batch_norm, collectives
from torch_xla._internal.replicas.primitives import Group, Groups


def all_reduce(reduce_type: str, value: Tensor, scale: float = 1.0, groups: Groups = None) -> Tensor:
    """Returns the reduction over the ranks, times `scale`."""
    return collectives.all_reduce(reduce_type, value, scale, groups)


def all_gather(value: Tensor, dim: int = 0) -> Tensor:
    """Returns the ranks' tensors, concatenated along `dim`."""
    return collectives.all_gather(value, dim)


def distributed_mm(w: Tensor, x: Tensor, split: int = 1) -> Tensor:
    """Returns `W @ x`, where `W` is the ranks' `w` side by side, and each rank has an `x` of its own.

    No rank ever holds `W`. Instead the `x` travel, `1 / split` of their columns at a time.
    """
    ranks = x.shape[0] // w.shape[1]
    outputs = []
    for columns in x.chunk(split, dim=1):
        rows_for_own_shard = collectives.all_to_all(columns, 0, 1, ranks)
        outputs.append(
            collectives.reduce_scatter(collectives.REDUCE_SUM, w @ rows_for_own_shard, 1, 1, ranks)
        )
    return torch.cat(outputs, dim=1)


class AllReduce:
    """`AllReduce.apply(input, reduce_type, scale, groups)` is `all_reduce`."""

    @staticmethod
    def apply(input: Tensor, reduce_type: str, scale: float, groups: Groups) -> Tensor:
        return all_reduce(reduce_type, input, scale, groups)


class AllGather:
    """`AllGather.apply(input, dim)` is `all_gather`."""

    apply = staticmethod(all_gather)


class AllReduceSumLayer:
    """`AllReduceSumLayer.apply(x)` is the sum over the ranks."""

    @staticmethod
    def apply(x: Tensor) -> Tensor:
        return all_reduce(collectives.REDUCE_SUM, x)


class SyncBatchNorm(torch.nn.modules.batchnorm._BatchNorm):
    """Batch normalisation over the batches of all ranks, which may differ in size.

    It takes the arguments of `torch.nn.BatchNorm2d`, and inputs of any rank with the channels second.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"expected an input of shape [N, {self.num_features}, ...], but got {list(input.shape)}"
            )

    def forward(self, input: Tensor | None = None, *, batch: Tensor | None = None) -> Tensor:
        """`batch` is torch_xla's name for the input."""
        if (input := batch if input is None else input) is None:
            raise TypeError("SyncBatchNorm: expected an input")
        if not self.training and self.track_running_stats:
            return super().forward(input)
        return batch_norm.normalize(self, input, Group.of(None))
