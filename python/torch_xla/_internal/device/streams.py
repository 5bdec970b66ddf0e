"""Streams and events, for code that was written for CUDA's.

A device runs its work in the order in which it was recorded, and XLA overlaps what it can. So every stream is that one
queue, and none has to wait for another.
"""

import contextlib
from typing import Self

import torch

from torch_xla import _XLAC
from torch_xla._internal.device.indices import DeviceLike, index_of


def synchronize(device: DeviceLike = None) -> None:
    """Runs all recorded work, and waits for the device to finish it."""
    _XLAC.flush()
    _XLAC.wait_for_device(index_of(device))


class Event:
    """A point in a device's queue. It cannot be timed, since a step is one program."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._stream: Stream | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        """Stands for all that has been recorded so far."""
        self._stream = stream or Stream()

    def wait(self, stream: "Stream | None" = None) -> None:
        """Later work already comes after it."""

    def synchronize(self) -> None:
        """Runs that work, and waits for it."""
        if self._stream is not None:
            self._stream.synchronize()
            self._stream = None

    def query(self) -> bool:
        """Waits too, since work that is only recorded would never finish."""
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """Raises."""
        raise NotImplementedError(
            "an xla event has no time; read the clock after torch.xla.synchronize(), or use the profiler"
        )


class Stream(contextlib.AbstractContextManager["Stream"]):
    """A device's queue. `priority` has no effect."""

    stream_id = 0
    device_type = torch._C._autograd.DeviceType.XLA.value

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        self.device_index = index_of(device)
        self.device = torch.device("xla", self.device_index)

    def wait_stream(self, stream: "Stream") -> None:
        """Later work already comes after the other's."""

    def wait_event(self, event: Event) -> None:
        """Later work already comes after the event."""

    def record_event(self, event: Event | None = None) -> Event:
        """Records the event, or a new one, and returns it."""
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        """Runs all recorded work, and waits for the device to finish it."""
        synchronize(self.device)

    def query(self) -> bool:
        """Waits too, since work that is only recorded would never finish."""
        self.synchronize()
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.device == self.device

    def __hash__(self) -> int:
        return hash(self.device)


def current_stream(device: DeviceLike = None) -> Stream:
    """The device's one queue."""
    return Stream(device)


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[object]:
    """A block whose work goes to that stream, as all work does."""
    return contextlib.nullcontext()
