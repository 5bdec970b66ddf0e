"""Starts one process for each device. Training scripts know this module as `xmp`."""

import contextlib
import fcntl
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from torch_xla import _XLAC
from torch_xla._internal import pjrt
from torch_xla._internal.replicas import host, launcher, rank_main, world
from torch_xla._internal.spmd import topology

_T = TypeVar("_T")


def spawn(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> launcher.Ranks | None:
    """Calls `fn(rank, *args)` in a new process for each rank. Each has one device, `xla:0`, and a share of the cores.

    If one rank fails, the others are ended, and its exception is raised here, caused by one that shows its traceback.
    A single rank runs in this process, and so does this process's own rank under `torchrun`. On a TPU slice of
    several hosts, call it on each: their ranks form one job.

    Args:
        fn: With the `spawn` method, it must be importable.
        args: Further arguments for `fn`.
        nprocs: The number of ranks on this host. By default there is one for each visible chip; on the CPU,
            `LAZULI_EMULATE_TPU` or else `CPU_NUM_DEVICES`. With 1, there is no other rank on any host.
        join: Wait for the ranks. Otherwise the result has their `processes`, and a `join()`; exiting also joins.
        daemon: Whether the processes are daemons, which cannot have data-loading workers.
        start_method: `"spawn"`, or `"fork"` if this process has not used the device.
    """
    ranks = pjrt.start_ranks(fn, args, nprocs, daemon, start_method)
    if ranks is None or not join:
        return ranks
    ranks.join()
    return None


def create_optimized_replica_groups() -> list[list[int]] | None:
    """Returns `groups` for `all_reduce`: all the ranks, in the order of a ring along the links between their chips.

    Every rank must call it. It returns `None`, which stands for the ranks in order, unless they are the eight chips
    of a 2 x 4 or 2 x 2 x 2 grid. Those are the TPU slices for which torch_xla gives an order.
    """
    if world.replica().size != 8:
        return None
    own = _XLAC.device_attributes(_XLAC.current_device()).get("coords")
    places = host.mesh_reduce("create_optimized_replica_groups", own, list)
    order = None if None in places else topology.ring(places)
    return None if order is None else [order]


class _Turn(threading.local):
    taken = False


_turn = _Turn()


@contextlib.contextmanager
def _one_rank_at_a_time() -> Iterator[None]:
    """By a file's lock, which holds however the ranks were started, and is freed if its holder dies."""
    if _turn.taken or world.place().local_size == 1:
        yield
        return
    job = rank_main.current_job
    name = f"lazuli-{os.getuid()}-{int(os.environ.get('MASTER_PORT') or 0)}.lock"
    path = (job.folder if job else Path(tempfile.gettempdir())) / name
    with open(os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _turn.taken = True
        try:
            yield
        finally:
            _turn.taken = False
            fcntl.flock(lock, fcntl.LOCK_UN)


class MpSerialExecutor:
    """Lets the ranks of a host take turns, for example to download a dataset."""

    def run(self, fn: Callable[[], _T]) -> _T:
        """Returns `fn()`, called while no other rank of this host is in a `run`."""
        with _one_rank_at_a_time():
            return fn()


class MpModelWrapper:
    """Holds a model that was made before the ranks were, so that forked ranks share its host memory."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to(self, device: torch.device | str) -> torch.nn.Module:
        """Moves the model to the device, one rank at a time, and returns it."""
        return MpSerialExecutor().run(lambda: self._model.to(device))
