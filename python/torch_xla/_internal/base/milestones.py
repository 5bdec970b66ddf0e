"""Points in a process's life that a lower layer announces, and a higher one waits for."""

import collections
import enum
import threading
from collections.abc import Callable


class Milestone(enum.Enum):
    """The values are the manual's words."""

    IMPORT = "`import torch_xla`"
    FIRST_USE = "the first use of the device"
    FIRST_USE_OF_GPU = "the first use of the device, if it is a GPU"
    FIRST_MESH_OF_PROCESSES = "`use_spmd` in a job of several processes"
    FIRST_TRACE = "the first traced function"
    FIRST_CAPTURE = "the first `capture`"
    FIRST_SHARDING = "the first `mark_sharding`"
    FIRST_FSDP_WRAPPER = "the first FSDP wrapper"
    FIRST_FSDP_SHARD = "the first FSDP wrapper on several ranks"
    FIRST_XLA_GROUP = "the first process group of the backend `xla`"
    FIRST_HOST_GROUP = "the first `CheckpointManager` or `async_save` that needs a Gloo group of the ranks"
    FIRST_MESH_OF_RANKS = "the first xla `DeviceMesh` of ranks"
    FIRST_MESH_OF_DEVICES = "the first xla `DeviceMesh` of devices"

    def then(self, action: Callable[[], object]) -> None:
        _waiting[self].append(action)

    def reach(self) -> None:
        """Runs what waits for it, once. Other threads that reach it meanwhile wait until that is done."""
        if waiting := _waiting[self]:
            with _lock:
                while waiting:
                    waiting[0]()
                    waiting.popleft()


_waiting: dict[Milestone, collections.deque[Callable[[], object]]] = {
    each: collections.deque() for each in Milestone
}
_lock = threading.RLock()
