"""Adds our spans to `torch.profiler`'s traces, and the device's time to its table. Both use the epoch's clock."""

import gzip
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_xla._internal.profiling import chrome, table
from torch_xla._internal.profiling.timeline import Profile

_ATTRIBUTE = "_xla_profile"


def start(original: Callable[..., None], profiler: Any) -> None:
    original(profiler)
    if earlier := getattr(profiler, _ATTRIBUTE, None):
        earlier.stop()
    setattr(profiler, _ATTRIBUTE, Profile())


def stop(original: Callable[..., Any], profiler: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        if profile := getattr(profiler, _ATTRIBUTE, None):
            profile.finish()
    finally:
        result = original(profiler, *args, **kwargs)
    return result


def with_device_time(original: Callable[..., None], profiler: Any) -> None:
    is_fresh = profiler._function_events is None
    original(profiler)
    profile = getattr(profiler, _ATTRIBUTE, None)
    if not is_fresh or profile is None or not profiler.kineto_results or not (work := profile.work()):
        return
    events = profiler._function_events
    # Those of earlier cycles come last, and have another origin.
    own = events[: profiler._stats.number_of_events]
    events += table.device_events(own, work, profiler.kineto_results.trace_start_ns())
    events._use_device = events._use_device or "xla"
    for event in events:
        event.use_device = events._use_device


def export(
    original: Callable[..., Any], profiler: Any, /, path: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> Any:
    result = original(profiler, path, *args, **kwargs)
    if (profile := getattr(profiler, _ATTRIBUTE, None)) and Path(path).is_file():
        _insert(profile, Path(path))
    return result


def _insert(profile: Profile, path: Path) -> None:
    """Splices text. Parsing would take many times the file's size, and PyTorch does not escape every name."""
    if not (tracks := profile.tracks()):
        return
    text = path.read_bytes()
    if compressed := text.startswith(b"\x1f\x8b"):
        text = gzip.decompress(text)
    if (events := re.search(rb'"traceEvents":\s*\[\s*', text)) is None:
        raise RuntimeError(f"cannot add the xla device's spans to {path}, which has no traceEvents")
    origin = re.search(rb'"baseTimeNanoseconds":\s*(\d+)', text)
    rest = memoryview(text)[events.end() :]
    file: Any
    with gzip.open(path, "wb") if compressed else path.open("wb") as file:
        file.write(text[: events.end()])
        chrome.write_events(file, tracks, int(origin[1]) if origin else 0, profile.dropped)
        file.write(b"" if bytes(rest[:1]) == b"]" else b",\n")
        file.write(rest)
