"""Loaders that put batches on the device, and end a step before each.

They have no thread. Ending a step only launches it, so the next batch is loaded while the device works. That keeps
a loader's own collectives in program order, lets its exceptions through, and leaves nothing behind when a loop is
left early. For loading in parallel, give the `DataLoader` workers.
"""

import collections
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

import torch_xla
from torch_xla._internal.data import host_copies, nested
from torch_xla._internal.device import varying_sizes
from torch_xla._internal.device.indices import DeviceLike, index_of
from torch_xla._internal.spmd.input_sharding import InputSharding, shard_inputs


class ParallelLoader:
    """One pass over `cpu_loader`, dealt out to `devices` in turn. A last round that cannot serve them all is dropped.

    `batches_per_execution` batches go into one step. The arguments about prefetching and threads have no effect, and
    nor has `batchdim`. In SPMD mode, `input_sharding` is a `ShardingSpec` for a batch's tensors of its rank, or a
    dict with one for each key of the batch.

    `buckets` gives the sizes that a dimension of the batch's tensors is padded to, as in `{1: [128, 512]}`. A list
    alone is for dimension 1. The tensors keep their shapes, and the step is compiled once for each bucket.
    """

    def __init__(
        self,
        cpu_loader: Iterable[Any],
        devices: Sequence[DeviceLike],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: InputSharding = None,
        *,
        buckets: Mapping[int, Iterable[int]] | Iterable[int] | None = None,
    ) -> None:
        if batches_per_execution < 1:
            raise ValueError(f"batches_per_execution must be at least 1, but got {batches_per_execution}")
        self._input_sharding = input_sharding
        by_dim = {} if buckets is None else buckets if isinstance(buckets, Mapping) else {1: buckets}
        self._buckets = {
            operator.index(dim): varying_sizes.checked_buckets(sizes) for dim, sizes in by_dim.items()
        }
        self._cpu_loader: Any = cpu_loader
        self._batches: Iterator[Any] | None = None
        self._batches_per_execution = batches_per_execution
        self._dealt: dict[int, collections.deque[Any]] = {
            index_of(device): collections.deque() for device in devices
        }

    @property
    def batches_per_execution(self) -> int:
        return self._batches_per_execution

    def per_device_loader(self, device: DeviceLike) -> "PerDeviceLoader":
        """Returns the iterator over one device's batches."""
        if index_of(device) not in self._dealt:
            raise ValueError(f"{device} is not one of this loader's devices")
        return PerDeviceLoader(self, device)

    def per_device_samples(self) -> int:
        """Returns the number of batches that each device gets."""
        return len(self._cpu_loader) // len(self._dealt)

    def next_item(self, device: DeviceLike) -> Any:
        """Returns the device's next batch, or `None` after the last. Does not end the step."""
        return next(self._take(device), None)

    def close(self) -> None:
        """Lets go of the source's iterator, and with it any workers."""
        self._batches = iter(())
        for waiting in self._dealt.values():
            waiting.clear()

    def _take(self, device: DeviceLike) -> Iterator[Any]:
        """Yields one batch, or none."""
        waiting = self._dealt[index_of(device)]
        if not waiting:
            if self._batches is None:
                self._batches = iter(self._cpu_loader)
            try:  # By `next` alone, since many an iterator's `__iter__` starts afresh, or is missing.
                batches = [next(self._batches) for _ in self._dealt]
            except StopIteration:
                self._batches = iter(())
                return
            for queue, batch in zip(self._dealt.values(), batches, strict=True):
                queue.append(batch)
        batch = shard_inputs(host_copies.to_device(waiting.popleft(), device), self._input_sharding)
        for dim, sizes in self._buckets.items():
            for tensor in nested.find_selected(batch, torch.is_tensor):
                if -tensor.dim() <= dim < tensor.dim():
                    varying_sizes.mark(tensor, dim, sizes)
        yield batch


class PerDeviceLoader:
    """An iterator over one device's batches."""

    def __init__(self, loader: ParallelLoader, device: DeviceLike) -> None:
        self._loader, self._device = loader, device
        self._count = 0

    def __iter__(self) -> "PerDeviceLoader":
        return self

    def __len__(self) -> int:
        return self._loader.per_device_samples()

    def __next__(self) -> Any:
        ends_step = self._count % self._loader.batches_per_execution == 0
        if ends_step:
            torch_xla.sync()
        self._count += 1
        for batch in self._loader._take(self._device):
            return batch
        if not ends_step:
            torch_xla.sync()
        raise StopIteration

    next = __next__


class MpDeviceLoader:
    """Wraps a loader for one device, and has its length and attributes. `kwargs` are those of `ParallelLoader`."""

    def __init__(self, loader: Iterable[Any], device: DeviceLike, **kwargs: Any) -> None:
        self._loader: Any = loader
        self._device = device
        self._parallel_loader_kwargs = kwargs

    def __iter__(self) -> Iterator[Any]:
        loader = ParallelLoader(self._loader, [self._device], **self._parallel_loader_kwargs)
        return loader.per_device_loader(self._device)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling ask for special methods, which must not be the inner loader's, before it is set.
        if name == "_loader" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._loader, name)
