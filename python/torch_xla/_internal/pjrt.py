"""Starts ranks. Launchers and tests that were written for torch_xla import these by this path."""

import functools
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from torch_xla import _XLAC
from torch_xla._internal import tpu
from torch_xla._internal.base import scratch
from torch_xla._internal.data import host_copies
from torch_xla._internal.device import device_module
from torch_xla._internal.plugins import registry
from torch_xla._internal.replicas import launcher, rank_main, threads, world

_T = TypeVar("_T")

# Every rank is connected to every other.
_MAX_PROCESSES = 127


def start_ranks(
    fn: Callable[..., object],
    args: Sequence[Any],
    nprocs: int | None,
    daemon: bool,
    start_method: str,
    spares_this_process: bool = False,
) -> launcher.Ranks | None:
    """Returns `None` if this process was the rank, and has run `fn`."""
    own = world.place()
    if own.size > 1 and rank_main.current_job is not None:
        raise RuntimeError("spawn was called in a process that is already one of its ranks")
    plugin = registry.chosen_plugin()
    size = plugin.physical_chip_count() if nprocs is None else nprocs
    if not 1 <= size <= _MAX_PROCESSES:
        raise ValueError(f"nprocs must be from 1 to {_MAX_PROCESSES}, but got {size}")
    tpu.emulated_cores()  # Gives its notice here, rather than in a rank.
    hosts = None if nprocs == 1 else _hosts()
    if own.size > 1:
        world.describe_hosts(own)
    elif size > 1 or hosts or spares_this_process:
        return launcher.Ranks(fn, args, size, daemon, start_method, hosts)
    initialize_singleprocess()
    fn(own.rank, *args)
    return None


def _hosts() -> rank_main.Hosts | None:
    plugin = registry.chosen_plugin()
    names = plugin.host_names() if world.place().size == 1 else ()
    return rank_main.Hosts(names, plugin.host_index()) if names else None


def spawn(
    fn: Callable[..., object],
    nprocs: int | None = None,
    start_method: str = "spawn",
    args: Sequence[Any] = (),
) -> None:
    """Like `xla_multiprocessing.spawn`, with the arguments in another order."""
    if ranks := start_ranks(fn, args, nprocs, False, start_method):
        ranks.join()


def run_multiprocess(
    fn: Callable[..., _T], *args: Any, start_method: str = "spawn", **kwargs: Any
) -> dict[int, _T]:
    """Returns `fn(*args, **kwargs)` by rank, for this host's ranks, with any tensors on the CPU.

    Even a single rank gets a process of its own. Under `torchrun`, this process is the rank.
    """
    with scratch.claim(Path(tempfile.gettempdir()), "lazuli-") as folder:
        folder.mkdir(0o700)
        job = functools.partial(fn, *args, **kwargs), folder
        if ranks := start_ranks(_keep_result, job, None, False, start_method, spares_this_process=True):
            ranks.join()
        paths = sorted(folder.iterdir(), key=lambda path: int(path.name))
        return {int(path.name): pickle.loads(path.read_bytes()) for path in paths}


def _keep_result(rank: int, function: Callable[[], object], folder: Path) -> None:
    initialize_singleprocess()
    (folder / str(rank)).write_bytes(pickle.dumps(host_copies.to_cpu(function())))


def spawn_threads(fn: Callable[..., object], args: Sequence[Any] = ()) -> None:
    """Calls `fn(rank, *args)` on a thread for each of this process's devices. Their collectives use the host."""

    def run(rank: int) -> None:
        with device_module.device(rank):
            fn(rank, *args)

    if world.place().size > 1:
        raise RuntimeError("spawn_threads: this process is already one of several ranks")
    threads.Team(_XLAC.device_count()).run(run)


def initialize_singleprocess() -> None:
    """Has a process that is the only rank use one chip, unless it has already used the device."""
    if world.place().size == 1 and _XLAC.started_device_type() is None:
        registry.chosen_plugin().configure_single_process()


def initialize_multiprocess(local_rank: int, local_world_size: int) -> None:
    """Makes a process that another launcher started one of the ranks. Call it before the device is first used.

    The ranks are those of `torchrun`'s variables, or else of PyTorch's default process group. Without either, every
    host has `local_world_size` ranks, which meet at `MASTER_ADDR` and `MASTER_PORT`.
    """
    local_rank, local_size = int(local_rank), int(local_world_size)
    if not 0 <= local_rank < local_size:
        raise ValueError(f"initialize_multiprocess: {local_size} ranks on a host have no rank {local_rank}")
    if world.place().size == 1 and (dist.get_world_size() if dist.is_initialized() else local_size) > 1:
        if _XLAC.started_device_type() is not None:
            raise RuntimeError("initialize_multiprocess: call it before the xla device is first used")
        if dist.is_initialized():
            rank, size = dist.get_rank(), dist.get_world_size()
            rank_main.take_place(world.Place(rank, size, local_rank, local_size, rank // local_size))
            world.connect(dist.distributed_c10d._get_default_store(), rank, size)
        else:
            hosts = _hosts()
            rank_main.take_place(rank_main.place_among(hosts, local_rank, local_size))
            rank_main.meet_at(hosts.names[0] if hosts else os.environ.get("MASTER_ADDR", "127.0.0.1"))
    initialize_singleprocess()
    _XLAC.check_device(0)
