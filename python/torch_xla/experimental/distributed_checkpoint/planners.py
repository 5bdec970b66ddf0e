"""Planners with which `torch.distributed.checkpoint` saves and loads a tensor shard by shard."""

import collections
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from torch_xla import _XLAC
from torch_xla._internal.data.saving import saving_as_cpu
from torch_xla.experimental.distributed_checkpoint._helpers import (
    _is_sharded_tensor,
    chunk_layout,
    read_chunks,
)


class _SplitState:
    state_dict: dict[str, Any]

    @property
    def sharded_state_dict(self) -> dict[str, Any]:
        """The tensors that are split over the devices, by their flattened keys."""
        return {key: value for key, value in self.state_dict.items() if _is_sharded_tensor(value)}

    @property
    def unsharded_state_dict(self) -> dict[str, Any]:
        """All the other values."""
        return {key: value for key, value in self.state_dict.items() if not _is_sharded_tensor(value)}


class SPMDSavePlanner(_SplitState, DefaultSavePlanner):
    """Writes each distinct shard once, without its padding. The checkpoint loads on any mesh, and in plain PyTorch."""

    def __init__(self) -> None:
        super().__init__()
        self._unwritten: dict[str, dict[torch.Size, torch.Tensor]] = {}
        self._lock = threading.Lock()  # A writer may have several threads.

    def set_up_planner(
        self, state_dict: dict[str, Any], *args: Any, storage_meta: Any = None, **kwargs: Any
    ) -> None:
        """Takes the state dict, and runs what is recorded, which settles the shardings."""
        if len(args) == 1 and isinstance(args[0], bool):  # In torch_xla, `is_coordinator` comes second.
            args = None, *args
        if storage_meta is not None:
            kwargs["storage_meta"] = storage_meta
        super().set_up_planner(state_dict, *args, **kwargs)
        self._unwritten.clear()
        if any(
            isinstance(value, torch.Tensor) and value.device.type == "xla"
            for value in self.state_dict.values()
        ):
            _XLAC.flush()

    def create_local_plan(self) -> SavePlan:
        """Returns PyTorch's plan, with an item for each shard in place of each sharded tensor."""
        plan = super().create_local_plan()
        self.plan = dataclasses.replace(
            plan, items=[part for item in plan.items for part in self._split(item)]
        )
        return self.plan

    def _split(self, item: WriteItem) -> Iterator[WriteItem]:
        value = self.state_dict[item.index.fqn]
        if item.tensor_data is None or not _is_sharded_tensor(value):
            yield item
            return
        for position, chunk in enumerate(chunk_layout(value)):
            yield WriteItem(
                MetadataIndex(item.index.fqn, chunk.offsets, position),
                WriteItemType.SHARD,
                tensor_data=dataclasses.replace(item.tensor_data, chunk=chunk),
            )

    def lookup_object(self, index: MetadataIndex) -> Any:
        """Returns a shard on the CPU, or an unsharded value."""
        value = self.state_dict[index.fqn]
        if index.offset is None or not _is_sharded_tensor(value):
            return super().lookup_object(index)
        with self._lock:
            if index.offset not in self._unwritten.get(index.fqn, {}):
                self._unwritten[index.fqn] = read_chunks(value)
            return self._unwritten[index.fqn].pop(index.offset)

    def transform_object(self, write_item: WriteItem, object: Any) -> Any:
        """Serializes what is not a tensor. Tensors inside it will load as the CPU's."""
        with saving_as_cpu():
            return super().transform_object(write_item, object)


class SPMDLoadPlanner(_SplitState, DefaultLoadPlanner):
    """Loads in place, into whatever shardings the state dict's tensors have.

    Each tensor on the device is put together on the host, and changes only once all of it has been read.
    """

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        """Takes the state dict to fill."""
        super().set_up_planner(state_dict, metadata, is_coordinator)
        self._on_host: dict[str, torch.Tensor] = {}
        self._unread: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def create_local_plan(self) -> LoadPlan:
        """Returns PyTorch's plan, with the reads for each shard in place of those for each sharded tensor."""
        plan, sharded = super().create_local_plan(), self.sharded_state_dict
        assert self.metadata is not None
        items = [item for item in plan.items if item.dest_index.fqn not in sharded]
        for key, tensor in sharded.items():
            saved = self.metadata.state_dict_metadata.get(key)
            if isinstance(saved, TensorStorageMetadata):
                items += create_read_items_for_chunk_list(key, saved, chunk_layout(tensor))
            elif saved is not None:
                raise ValueError(f"the checkpoint's {key} is not a tensor")
        self._unread = collections.Counter(item.dest_index.fqn for item in items)
        return dataclasses.replace(plan, items=items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        """Returns the tensor on the host that receives the data, from the index's offset on."""
        target = self.state_dict[index.fqn]
        if not _XLAC.has_cell(target):
            return super().lookup_tensor(index)
        with self._lock:
            if index.fqn not in self._on_host:
                self._on_host[index.fqn] = torch.zeros(target.shape, dtype=target.dtype, device="cpu")
            return self._on_host[index.fqn][tuple(slice(start, None) for start in index.offset or ())]

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        """Sends a tensor to the devices after its last read."""
        key = read_item.dest_index.fqn
        with self._lock, torch.no_grad():
            self._unread[key] -= 1
            if self._unread[key] == 0 and key in self._on_host:
                self.state_dict[key].copy_(self._on_host.pop(key))
