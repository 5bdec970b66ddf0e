"""Turns SIGTERM, which a scheduler sends before it takes the machine away, into a notice."""

import os
import signal
import threading
import warnings
import weakref
from types import FrameType
from typing import Any


class Notice:
    """While one exists, SIGTERM sets `received`, and does not end the process."""

    def __init__(self) -> None:
        self.received = False
        if threading.current_thread() is not threading.main_thread():
            warnings.warn(
                "only a CheckpointManager made on the main thread can notice preemption", stacklevel=3
            )
            return
        handler = signal.getsignal(signal.SIGTERM)
        if not isinstance(handler, _Handler):
            handler = _Handler(previous=handler)
            signal.signal(signal.SIGTERM, handler)
        handler.notices.add(self)


class _Handler:
    def __init__(self, previous: Any) -> None:
        self._previous, self._process = previous, os.getpid()
        self.notices: weakref.WeakSet[Notice] = weakref.WeakSet()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A forked child, such as a pool's worker, must still end when it is told to.
        notices = list(self.notices) if os.getpid() == self._process else []
        for notice in notices:
            notice.received = True
        if callable(self._previous):
            self._previous(number, frame)
        elif not notices and self._previous != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
