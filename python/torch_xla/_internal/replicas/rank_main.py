"""What a launched process does around the user's function."""

import contextlib
import dataclasses
import os
import pickle
import shutil
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._C._distributed_c10d import FileStore

from torch_xla import _XLAC
from torch_xla._internal.replicas import world


@dataclasses.dataclass(frozen=True)
class Job:
    function: Callable[..., object]
    args: Sequence[Any]
    size: int
    folder: Path  # Private to the job: it holds the store and the ranks' reports.
    launcher: int
    forks: bool

    def report_path(self, rank: int) -> Path:
        return self.folder / f"report-{rank}"


@dataclasses.dataclass(frozen=True)
class Report:
    """Of the exception that ended a rank."""

    time: float
    traceback: str
    pickled: bytes | None


# Set in launched processes.
current_job: Job | None = None


def run(job: Job, rank: int) -> None:
    global current_job
    current_job = job
    threading.Thread(target=_follow_launcher, args=(job,), name="launcher-watch", daemon=True).start()
    try:
        _prepare(job, rank)
        try:
            job.function(rank, *job.args)
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        _XLAC.finish_collectives()
    except BaseException as error:
        _write_report(job.report_path(rank), error)
        world.leave(1)


def _prepare(job: Job, rank: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0")
    os.environ.update(WORLD_SIZE=str(job.size), LOCAL_WORLD_SIZE=str(job.size))
    world.describe_hosts(world.place())
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # For groups that the user makes.
    if job.forks:
        torch.set_num_threads(1)  # OpenMP hangs in a child whose parent has used it.
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // job.size))
    world.connect(FileStore(str(job.folder / "store"), -1), rank, job.size, address="127.0.0.1")


def _follow_launcher(job: Job) -> None:
    """A launcher that is killed cannot end its ranks, or clean up."""
    parent = os.getppid()
    while os.getppid() == parent and Path(f"/proc/{job.launcher}").exists():
        time.sleep(0.2)
    shutil.rmtree(job.folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGKILL)


def _write_report(path: Path, error: BaseException) -> None:
    pickled = None
    with contextlib.suppress(Exception):
        pickled = pickle.dumps(error)
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(Report(time.monotonic(), traceback.format_exc(), pickled)))
    partial.rename(path)
