"""Collectives over long lists, a bounded number of bytes at a time. `torch_xla.core.xla_model` exports them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_xla._internal.replicas import collectives
from torch_xla._internal.replicas.primitives import Groups


class CoalescingBuckets:
    """Calls `func(inputs, outputs)` on runs of the lists that stay within `bucket_cap_mb`, or are one tensor long."""

    def __init__(
        self,
        func: Callable[[list[Tensor], list[Tensor] | None], Sequence[Tensor]],
        input_list: Sequence[Tensor],
        output_list: Sequence[Tensor] | None = None,
        bucket_cap_mb: float = 160,
    ) -> None:
        if output_list is not None and len(output_list) != len(input_list):
            raise ValueError(
                f"expected {len(input_list)} outputs, one for each input, but got {len(output_list)}"
            )
        self._func, self._inputs, self._outputs, self._cap = (
            func,
            input_list,
            output_list,
            bucket_cap_mb * 2**20,
        )
        self._bucket: dict[int, Tensor] = {}
        self._bytes = 0
        self._results: list[Tensor] = []

    def add(self, tensor: Tensor, idx: int) -> None:
        """Adds the input at position `idx`, after flushing the bucket if it has no room."""
        if self._bytes + tensor.nbytes > self._cap:
            self.flush()
        self._bucket[idx] = tensor
        self._bytes += tensor.nbytes

    def flush(self) -> None:
        """Calls the function on the bucket, unless it is empty."""
        bucket, self._bucket, self._bytes = self._bucket, {}, 0
        if bucket:
            outputs = None if self._outputs is None else [self._outputs[idx] for idx in bucket]
            self._results += self._func(list(bucket.values()), outputs)

    def __call__(self) -> list[Tensor]:
        """Goes through all the inputs, and returns the results in their order."""
        for idx, tensor in enumerate(self._inputs):
            self.add(tensor, idx)
        self.flush()
        results, self._results = self._results, []
        return results


def _in_buckets(
    collective: Callable[..., Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None, cap_mb: float
) -> list[Tensor]:
    return CoalescingBuckets(lambda some, into: collective(some, output=into), inputs, outputs, cap_mb)()


def all_gather_bucketized(
    input_list: Sequence[Tensor],
    dim: int = 0,
    groups: Groups = None,
    output: Sequence[Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> list[Tensor]:
    """`all_gather` of a list, in buckets."""
    gather = functools.partial(collectives.all_gather, dim=dim, groups=groups)
    return _in_buckets(gather, input_list, output, bucket_cap_mb)


def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: Sequence[Tensor],
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Sequence[Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> list[Tensor]:
    """`reduce_scatter` of a list, in buckets."""
    scatter = functools.partial(
        collectives.reduce_scatter,
        reduce_type,
        scale=scale,
        scatter_dim=scatter_dim,
        shard_count=shard_count,
        groups=groups,
    )
    return _in_buckets(scatter, input_list, output, bucket_cap_mb)


def all_reduce_bucketized_gradients(
    gradients: Sequence[Tensor], scale: float, groups: Groups, pin_layout: bool, bucket_cap_mb: float = 0
) -> None:
    """Sums and scales the gradients in place, in buckets."""
    CoalescingBuckets(
        lambda some, _: collectives.all_reduce(collectives.REDUCE_SUM, some, scale, groups),
        gradients,
        None,
        bucket_cap_mb,
    )()
