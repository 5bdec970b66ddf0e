"""Which patches the versions of PyTorch that Lazuli runs on need. It asks for features, not numbers."""

from typing import NamedTuple

import torch.utils.checkpoint
from torch._subclasses import fake_tensor
from torch.distributed import distributed_c10d


class Versions(NamedTuple):
    description: str
    include_installed: bool


ALL = Versions("All", True)

_splits_checkpoint = hasattr(torch.utils.checkpoint, "_checkpoint_without_reentrant_generator_impl")
WITH_CHECKPOINT_IMPL = Versions("From 2.14", _splits_checkpoint)
WITHOUT_CHECKPOINT_IMPL = Versions("Before 2.14", not _splits_checkpoint)

# Older ones have the list of such devices inside the fake tensor's constructor.
_asks_for_index = hasattr(fake_tensor, "_is_indexed_device_type")
WITH_INDEXED_DEVICE_TYPES = Versions("From 2.12", _asks_for_index)
WITHOUT_INDEXED_DEVICE_TYPES = Versions("2.11", not _asks_for_index)

WITH_RESIZE_WITH_ADDR = Versions("From 2.13", hasattr(torch.UntypedStorage, "_resize_with_addr_"))

WITH_FLIGHT_RECORDER_HOOK = Versions("From 2.15", hasattr(distributed_c10d, "_maybe_attach_flight_recorder"))

_attends_in_place = hasattr(torch.ops.aten, "_flash_attention_forward_no_dropout_inplace")
WITH_VARLEN_ATTN_OUT = Versions("From 2.12", _attends_in_place)
