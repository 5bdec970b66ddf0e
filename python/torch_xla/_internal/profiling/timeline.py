"""Hands the runtime's spans, and the user's, to every profile that is being taken."""

import collections
import dataclasses
import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch_xla import _XLAC
from torch_xla._internal.diagnostics import modules
from torch_xla._internal.steps import step_hooks

MAX_SPANS = 250_000
DEVICE = 0  # In place of a thread's id.

Details = Mapping[str, int | float | str]


class Span(NamedTuple):
    name: str
    thread: int
    start: int  # Nanoseconds since the epoch.
    length: int
    details: Details | None = None  # Only the user's spans and the operators' have them.


class Work(NamedTuple):
    """One run of one of XLA's instructions, or of an operator in a replay. What is not known is empty or 0."""

    operator: str
    instruction: str
    module: str
    place: str
    start: int
    length: int
    recorded_on: int  # A thread's id.
    recorded_at: int

    def as_span(self) -> Span:
        details = {"instruction": self.instruction, "module": self.module}
        known = {key: text for key, text in details.items() if text}
        return Span(self.operator or self.instruction, DEVICE, self.start, self.length, known)


@dataclasses.dataclass
class Track:
    """One row of a viewer. Its spans are in order, and any two are either apart or nested."""

    title: str
    spans: list[Span] = dataclasses.field(default_factory=list)
    _open_ends: list[int] = dataclasses.field(default_factory=list)

    def accept(self, span: Span) -> bool:
        while self._open_ends and self._open_ends[-1] <= span.start:
            self._open_ends.pop()
        if self._open_ends and self._open_ends[-1] < span.start + span.length:
            return False
        self._open_ends.append(span.start + span.length)
        self.spans.append(span)
        return True


class Profile:
    """The latest spans between its creation and `stop`."""

    def __init__(self) -> None:
        self._spans: collections.deque[Span] = collections.deque(maxlen=MAX_SPANS)
        self._work: collections.deque[Work] = collections.deque(maxlen=MAX_SPANS)
        self._seen = 0
        self.xspaces: list[bytes] = []  # From the plugin's own profiler.
        with _lock:
            _gather(stops_plugin=True)  # Of other profiles, and of programs that finished after the last.
            if not running:
                _XLAC.set_timeline(True)
                step_hooks.hooks.append(_gather)
            running.append(self)

    def catch_up(self) -> None:
        """Waits for the programs that have been launched, since a run is a span only once it ends."""
        _XLAC.settle()
        _gather(stops_plugin=True)

    def stop(self) -> None:
        with _lock:
            if self not in running:
                return
            if running == [self]:
                _XLAC.set_timeline(False)
            _gather(stops_plugin=True)
            running.remove(self)
            if not running:
                modules.forget()
                step_hooks.hooks.remove(_gather)

    def finish(self) -> None:
        try:
            self.catch_up()
        finally:
            self.stop()

    @property
    def dropped(self) -> int:
        with _lock:
            return self._seen - len(self._spans) - len(self._work)

    def work(self) -> list[Work]:
        with _lock:
            return list(self._work)

    def tracks(self) -> list[Track]:
        """A viewer discards a span that straddles the end of another, so such a one gets a further row."""
        with _lock:
            spans = [(span, *_row_of(span)) for span in self._spans]
            spans += ((work.as_span(), 3, f"Operators: {work.place}") for work in self._work)
        rows: dict[tuple[int, int, str], list[Track]] = collections.defaultdict(list)
        for span, order, title in sorted(spans, key=lambda entry: (entry[0].start, -entry[0].length)):
            tracks = rows[order, span.thread, title]
            if not any(track.accept(span) for track in tracks):
                tracks.append(Track(title))
                tracks[-1].accept(span)
        return [track for row in sorted(rows) for track in rows[row]]


running: list[Profile] = []
# Reentrant, because the garbage collector may stop a profile at any point.
_lock = threading.RLock()


def add(spans: Iterable[Span], dropped: int = 0) -> None:
    spans = list(spans)
    with _lock:
        for profile in tuple(running):
            profile._spans.extend(spans)
            profile._seen += len(spans) + dropped


def _gather(stops_plugin: bool = False) -> None:
    with _lock:
        spans, dropped = _XLAC.take_timeline()
        add((Span(*span) for span in spans), dropped)
        work, dropped, xspace = _XLAC.take_device_work(stops_plugin)
        for profile in tuple(running):
            profile._work.extend(map(Work._make, work))
            profile._seen += len(work) + dropped
            profile.xspaces += [xspace] if xspace else []


def _row_of(span: Span) -> tuple[int, str]:
    if span.details is not None:
        return 0, f"Traces of thread {span.thread}"
    return (2, "Device") if span.thread == DEVICE else (1, f"Runtime on thread {span.thread}")
