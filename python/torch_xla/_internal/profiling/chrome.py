"""Chrome's trace event format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

from torch_xla._internal.profiling.timeline import DEVICE, Span, Track
from torch_xla._internal.replicas import world

# Beyond Linux's ids, so that our rows are apart from those of real processes and threads in the same file.
_FIRST_ID = 2**23
_IDS_PER_RANK = 2**12


def write(file: IO[bytes], tracks: Sequence[Track], origin: int, dropped: int) -> None:
    """Times count from `origin`, since microseconds from the epoch are too many digits for a reader's floats."""
    file.write(b'{"displayTimeUnit": "ms", "baseTimeNanoseconds": %d, "traceEvents": [\n' % origin)
    write_events(file, tracks, origin, dropped)
    file.write(b"\n]}\n")


def write_events(file: IO[bytes], tracks: Sequence[Track], origin: int, dropped: int) -> None:
    """One or more elements of `traceEvents`, with commas between them."""
    for index, event in enumerate(_events(tracks, origin, dropped)):
        file.write((b",\n" if index else b"") + json.dumps(event).encode())


def _category_of(span: Span) -> str:
    if span.details is None:
        return "xla_runtime"
    return "xla_operator" if span.thread == DEVICE else "xla_trace"


def _events(tracks: Sequence[Track], origin: int, dropped: int) -> Iterator[dict[str, Any]]:
    rank = world.place().rank
    process = _FIRST_ID + rank * _IDS_PER_RANK
    title = f"torch_xla rank {rank}" + (f" ({dropped} spans were dropped)" if dropped else "")
    yield {"ph": "M", "name": "process_name", "pid": process, "tid": process, "args": {"name": title}}
    for row, track in enumerate(tracks, process + 1):
        place = {"pid": process, "tid": row}
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": track.title}}
        for span in track.spans:
            yield {
                "ph": "X",
                "cat": _category_of(span),
                "name": span.name,
                **place,
                "ts": (span.start - origin) / 1000,
                "dur": span.length / 1000,
                "args": span.details or {},
            }
