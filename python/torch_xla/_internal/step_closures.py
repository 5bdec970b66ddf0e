"""Functions that wait for the end of the current thread's step."""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

# A loop that outruns its background closures waits for them, rather than keep ever more steps' tensors alive.
_MAX_BACKLOG = 100


class _Closures(threading.local):
    def __init__(self) -> None:
        self.waiting: collections.deque[tuple[Callable[[], object], bool]] = collections.deque()
        self.backlog: collections.deque[Future[object]] = collections.deque()
        self.worker: ThreadPoolExecutor | None = None


_closures = _Closures()


def add(closure: Callable[[], object], in_background: bool) -> None:
    _closures.waiting.append((closure, in_background))


def run() -> None:
    """Also raises what an earlier background closure raised. One that a closure adds waits for the next step."""
    waiting, _closures.waiting = _closures.waiting, collections.deque()
    for closure, in_background in waiting:
        if not in_background:
            closure()
            continue
        _closures.worker = _closures.worker or ThreadPoolExecutor(1, "step-closures")
        _closures.backlog.append(_closures.worker.submit(closure))
    backlog = _closures.backlog
    while backlog and (backlog[0].done() or len(backlog) > _MAX_BACKLOG):
        backlog.popleft().result()
