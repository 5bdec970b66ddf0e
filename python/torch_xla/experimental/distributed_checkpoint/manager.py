"""Saves a run's checkpoints by step, in the background if asked, and finds them again."""

import collections
import logging
import operator
import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.utils import _DistWrapper

from torch_xla import _XLAC
from torch_xla._internal.sharded_checkpoints.chunks import _sharded_cpu_state_dict
from torch_xla._internal.sharded_checkpoints.groups import host_group
from torch_xla.experimental.distributed_checkpoint._folders import Folders
from torch_xla.experimental.distributed_checkpoint._preemption import Notice
from torch_xla.experimental.distributed_checkpoint.planners import SPMDLoadPlanner, SPMDSavePlanner

if torch.__version__ >= "2.15":
    from torch.distributed.checkpoint import FsspecReader, FsspecWriter  # type: ignore[attr-defined]
else:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

_logger = logging.getLogger(__name__)


class CheckpointManager:
    """Keeps a checkpoint of `torch.distributed.checkpoint` in `path/STEP` for each saved step.

    A checkpoint is offered only once it is whole, and older ones are deleted only after that. With several
    processes, each must make the same calls. If those of a mesh have no default process group, it makes one.

    Args:
        path: A folder, or any URL that `fsspec` knows.
        save_interval: Steps that are a multiple of this are saved.
        max_to_keep: How many of the most recently saved to keep. With 0, all are kept.
        max_pending_async: How many background saves may be unfinished before `save_async` waits.
        num_of_threads: The threads that write each checkpoint.
        process_group: The ranks that save together. By default, all.
        chkpt_on_preemption: Catch SIGTERM, and save at the next step. The loop should then ask
            `reached_preemption`, and end.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        save_interval: int,
        max_to_keep: int | None = 0,
        max_pending_async: int = 1,
        num_of_threads: int = 1,
        process_group: dist.ProcessGroup | None = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        for name, value, least in (
            ("save_interval", save_interval, 1),
            ("max_to_keep", max_to_keep or 0, 0),
            ("max_pending_async", max_pending_async, 1),
            ("num_of_threads", num_of_threads, 1),
        ):
            if value < least:
                raise ValueError(f"CheckpointManager: {name} must be at least {least}, but got {value}")
        self.base_path = os.path.expanduser(path)
        self.save_interval, self.max_to_keep, self.num_of_threads = save_interval, max_to_keep, num_of_threads
        self.chkpt_on_preemption = chkpt_on_preemption
        self._folders = Folders(self.base_path)
        self._max_pending = max_pending_async
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._background = ThreadPoolExecutor(1, "checkpoint")
        # The background thread and the caller's each have a group, so that their messages cannot cross.
        self._group, self._notice_group = host_group(process_group), host_group(process_group)
        self._notice = Notice() if chkpt_on_preemption else None
        self._preempted_at: int | None = None
        if self._group is None:
            warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")

    def all_steps(self) -> list[int]:
        """Returns the steps that have a whole checkpoint, in ascending order."""
        return sorted(self._folders.complete())

    def should_save(self, step: int) -> bool:
        """Returns whether the step is a multiple of the interval, or the one at which preemption was noticed."""
        is_preempted = self.chkpt_on_preemption and self.reached_preemption(step)
        return is_preempted or step % self.save_interval == 0

    def reached_preemption(self, step: int) -> bool:
        """Returns whether this is the first step that was asked about since any rank got SIGTERM."""
        if self._notice is None:
            raise RuntimeError("reached_preemption: the manager was made with chkpt_on_preemption=False")
        if self._on_any_rank(self._notice.received):
            self._notice.received, self._preempted_at = False, step
        return step == self._preempted_at

    def save(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Saves if `force` or `should_save(step)`, and returns whether it did."""
        if not (self.should_save(step) or force):
            return False
        _XLAC.flush()
        self.join()
        self._save(operator.index(step), state_dict)
        return True

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Like `save`, but returns once the state has been copied to the host.

        If the writing fails, that is logged, and raised by a later `save`, `save_async`, `restore` or `join`.
        """
        if not (self.should_save(step) or force):
            return False
        _XLAC.flush()
        self._wait_until_pending(self._max_pending - 1)
        future = self._background.submit(
            self._save, operator.index(step), _sharded_cpu_state_dict(state_dict)
        )
        future.add_done_callback(_log_failure)
        self._pending.append(future)
        return True

    def join(self) -> None:
        """Waits for the background saves."""
        self._wait_until_pending(0)

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        """Loads a step's checkpoint into the state dict, in place.

        Only the keys that it has are loaded, so call `prime_optimizer` first. Values other than tensors reach their
        owner through its `load_state_dict`.
        """
        _XLAC.flush()
        self.join()
        checkpoint = self._folders.complete().get(step)
        if checkpoint is None:
            raise ValueError(
                f"restore: {self.base_path} has no step {step}; its steps are {self.all_steps()}"
            )
        state_dict_loader.load(
            state_dict,
            storage_reader=FsspecReader(self._folders.url(checkpoint.name)),
            planner=SPMDLoadPlanner(),
            process_group=self._group,
            no_dist=self._group is None,
        )

    def _save(self, step: int, state_dict: dict[str, Any]) -> None:
        for name in self._on_first_rank(self._folders.names_to_write, step):
            self._on_first_rank(self._folders.begin, name)
            state_dict_saver.save(
                state_dict,
                storage_writer=FsspecWriter(self._folders.url(name), thread_count=self.num_of_threads),
                planner=SPMDSavePlanner(),
                process_group=self._group,
                no_dist=self._group is None,
            )
            self._on_first_rank(self._folders.mark_complete, name)
        self._on_first_rank(self._folders.remove_spare, step)
        self._on_first_rank(self._folders.remove_abandoned)
        if self.max_to_keep:
            self._on_first_rank(self._folders.keep_newest, self.max_to_keep)

    def _wait_until_pending(self, count: int) -> None:
        while len(self._pending) > count:
            self._pending[0].exception()  # Ctrl-C during this wait leaves the save in the queue.
            self._pending.popleft().result()

    def _on_first_rank(self, function: Callable[..., Any], *args: Any) -> Any:
        """Every rank gets the result, or the failure."""
        wrapper = _DistWrapper(self._group, use_dist=self._group is not None, coordinator_rank=0)
        return wrapper.broadcast(function.__name__, lambda: function(*args))

    def _on_any_rank(self, flag: bool) -> bool:
        if self._notice_group is None:
            return flag
        _XLAC.flush()  # A peer may be waiting for a collective that is still recorded here.
        count = torch.tensor(int(flag), device="cpu")
        dist.all_reduce(count, group=self._notice_group)
        return bool(count)


def _log_failure(future: Future[None]) -> None:
    if (error := future.exception()) is not None:
        _logger.error("a checkpoint could not be saved: %s", error)
