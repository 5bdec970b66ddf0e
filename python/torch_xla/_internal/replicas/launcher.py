"""Starts a process for each rank, and ends them all when one fails."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch.multiprocessing  # noqa: F401  # Lets tensors be arguments.

from torch_xla import _XLAC
from torch_xla._internal.base import scratch
from torch_xla._internal.replicas import rank_main, world

# The peers of a failed rank fail too. This is time for the first failure to show, if it was not the first seen.
_SETTLING_SECONDS = 0.2
_TERMINATION_SECONDS = 3


class RankFailure(RuntimeError):
    """A rank ended with a signal, a status or an exception."""


class Ranks:
    """The processes of one launch."""

    def __init__(
        self,
        function: Callable[..., object],
        args: Sequence[Any],
        size: int,
        daemon: bool,
        start_method: str,
        hosts: rank_main.Hosts | None = None,
    ) -> None:
        context: Any = multiprocessing.get_context(start_method)
        if start_method == "fork" and _XLAC.started_device_type() is not None:
            raise RuntimeError(
                "cannot fork ranks, because this process has already used the xla device; "
                "launch before the first use, or pass start_method='spawn'"
            )
        self._held = contextlib.ExitStack()
        folder = self._held.enter_context(scratch.claim(Path(tempfile.gettempdir()), "lazuli-"))
        folder.mkdir(0o700)
        self._job = rank_main.Job(
            function, args, size, hosts, folder, os.getpid(), forks=start_method != "spawn"
        )
        self.processes: list[BaseProcess] = []
        atexit.register(self._join_at_exit)
        try:
            for rank in self._job.ranks:
                process = context.Process(
                    target=rank_main.run, args=(self._job, rank), name=f"rank {rank}", daemon=daemon
                )
                process.start()
                self.processes.append(process)
        except BaseException:
            self._end()
            raise

    def pids(self) -> list[int | None]:
        """Returns the ranks' process ids."""
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None) -> bool:
        """Returns whether every rank has ended within `timeout` seconds, and raises the error of the first to fail."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        try:
            while not any(statuses := [process.exitcode for process in self.processes]):
                running = [
                    p.sentinel for p, status in zip(self.processes, statuses, strict=True) if status is None
                ]
                if not running:
                    self._end()
                    return True
                if time.monotonic() >= deadline:
                    return False
                # Not for long, since a rank's own children may keep its sentinel open after it has died.
                multiprocessing.connection.wait(running, min(0.2, deadline - time.monotonic()))
            time.sleep(_SETTLING_SECONDS)
            raise self._first_failure()
        except BaseException:
            self._end()
            raise

    def _join_at_exit(self) -> None:
        """If the caller never joined, a failure must still be reported."""
        if os.getpid() != self._job.launcher:
            return
        try:
            self.join()
        except Exception:
            traceback.print_exc()
            world.leave(1)

    def _end(self) -> None:
        atexit.unregister(self._join_at_exit)
        try:
            for process in self.processes:
                process.terminate()
            deadline = time.monotonic() + _TERMINATION_SECONDS
            while time.monotonic() < deadline and any(process.is_alive() for process in self.processes):
                time.sleep(0.01)
        finally:
            for process in self.processes:
                process.kill()
                process.join()
            self._held.close()

    def _first_failure(self) -> BaseException:
        reports: dict[int, rank_main.Report] = {}
        for rank, process in zip(self._job.ranks, self.processes, strict=True):
            status = process.exitcode
            if (path := self._job.report_path(rank)).exists():
                reports[rank] = pickle.loads(path.read_bytes())
            elif status:
                how = (
                    f"exited with status {status}" if status > 0 else f"was killed by {_signal_name(-status)}"
                )
                return RankFailure(f"rank {rank} {how}")
        rank = min(reports, key=lambda rank: reports[rank].time)
        failure = RankFailure(f"rank {rank} raised an exception:\n\n{reports[rank].traceback}")
        with contextlib.suppress(Exception):  # Not every exception can be rebuilt.
            if isinstance(error := pickle.loads(reports[rank].pickled or b""), Exception):
                error.__cause__ = failure
                return error
        return failure


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
