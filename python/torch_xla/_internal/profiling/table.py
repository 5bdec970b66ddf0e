"""Gives `torch.profiler`'s events their device time, in the form in which they get CUDA's."""

import bisect
import collections
from collections.abc import Iterator, Sequence
from typing import Any

from torch._C._autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from torch_xla._internal.profiling.timeline import Work

_ON_DEVICE = DeviceType.PrivateUse1  # The table refuses XLA's own type.


def device_events(events: Sequence[Any], work: Sequence[Work], origin: int) -> list[Any]:
    """Adds the work to the events that recorded it, and returns events for the work and for the modules.

    The events' times are microseconds since `origin`.
    """
    recorders = _Recorders(events)
    made: list[Any] = []
    for each in work:
        start, length = _microseconds(each.start - origin), _microseconds(each.length)
        name = _name_of(each)
        recorder = recorders.at(each.recorded_on, (each.recorded_at - origin) / 1000)
        if recorder is not None:
            recorder.append_kernel(name, 0, length)
        made.append(_event(name, start, length))
    made += _module_events(work, origin)
    return made


def _microseconds(nanoseconds: int) -> float:
    """In 1024ths, which floats add exactly. An event keeps only its two ends, and its rows must agree on its length."""
    return round(nanoseconds * 1.024) / 1024


def _name_of(work: Work) -> str:
    """It must differ from the operator's, or the table would have one row for the two."""
    return f"XLA {work.operator or work.instruction.partition('.')[0]}"


def _event(name: str, start: float, length: float, is_annotation: bool = False) -> Any:
    return FunctionEvent(
        id=-1,
        name=name,
        trace_name=name,
        overload_name="",
        thread=0,
        start_us=start,
        end_us=start + length,
        input_shapes=[],
        stack=[],
        device_type=_ON_DEVICE,
        is_user_annotation=is_annotation,
    )


def _module_events(work: Sequence[Work], origin: int) -> Iterator[Any]:
    """One for each module, as long as all its work and that of the modules inside it."""
    starts: dict[str, int] = {}
    lengths: dict[str, float] = collections.defaultdict(float)
    for each in work:
        path = each.module
        while path:
            starts.setdefault(path, each.start)
            lengths[path] += _microseconds(each.length)
            path = path.rpartition(".")[0]
    for path, length in lengths.items():
        yield _event(f"nn.Module: {path}", _microseconds(starts[path] - origin), length, is_annotation=True)


class _Recorders:
    """Finds the innermost operator that a thread was in at some time."""

    def __init__(self, events: Sequence[Any]) -> None:
        self._events: dict[int, list[Any]] = collections.defaultdict(list)
        for event in sorted(events, key=lambda event: (event.time_range.start, -event.time_range.end)):
            if event.device_type == DeviceType.CPU and not event.is_async:
                self._events[event.device_resource_id].append(event)

    def at(self, thread: int, time: float) -> Any:
        events = self._events[thread]
        after = bisect.bisect_right(events, time, key=lambda event: event.time_range.start)
        event = events[after - 1] if after else None
        while event is not None and event.time_range.end < time:
            event = event.cpu_parent
        return event
