"""Functions that wait for the end of the current thread's step."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from torch_xla._internal.base.backlog import Backlog

# A loop that outruns its background closures waits for them, rather than keep ever more steps' tensors alive.
_MAX_BACKLOG = 100


class _Closures(threading.local):
    def __init__(self) -> None:
        self.waiting: list[tuple[Callable[[], object], bool]] = []
        self.backlog = Backlog(_MAX_BACKLOG, "step-closures")
        self.are_ignored = False


_closures = _Closures()


def add(closure: Callable[[], object], in_background: bool) -> None:
    if not _closures.are_ignored:
        _closures.waiting.append((closure, in_background))


def count() -> int:
    return len(_closures.waiting)


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """For steps that are not run. Closures that were added before wait for one that is."""
    before, _closures.are_ignored = _closures.are_ignored, True
    try:
        yield
    finally:
        _closures.are_ignored = before


def run() -> None:
    """First raises what an earlier background closure raised. One that a closure adds waits for the next step."""
    if _closures.are_ignored:
        return
    _closures.backlog.collect()
    waiting, _closures.waiting = _closures.waiting, []
    for closure, in_background in waiting:
        if in_background:
            _closures.backlog.submit(closure)
        else:
            closure()
