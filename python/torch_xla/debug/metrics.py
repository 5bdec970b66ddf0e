"""Counters and timings of the runtime.

A counter is a number: `UncachedCompile`, `CachedCompile`, `MarkStep`, `xla::<operator>` for each recorded operator
and `aten::<operator>` for each that ran on the CPU instead. A metric is a series of samples: `CompileTime`,
`ExecuteTime`, `TransferToDeviceTime` and `TransferFromDeviceTime` in nanoseconds, and `OutboundData` and
`InboundData` in bytes. `ProgramMemory` has, for each program that is compiled, the bytes that a run
allocates.
"""

from collections.abc import Iterable

from torch_xla import _XLAC

MetricData = tuple[int, float, tuple[tuple[float, float], ...]]

_HEADLINE_COUNTERS = ("CachedCompile", "UncachedCompile", "MarkStep")
_HEADLINE_METRICS = ("CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime")
_PERCENTILES = (1, 5, 10, 20, 50, 80, 90, 95, 99)


def counter_names() -> list[str]:
    """Returns the names of the counters that are not zero."""
    return list(_XLAC.counter_values())


def counter_value(name: str) -> int | None:
    """Returns a counter's value, or `None` if it has not counted anything."""
    return _XLAC.counter_values().get(name)


def metric_names() -> list[str]:
    """Returns the names of the metrics that have samples."""
    return list(_XLAC.metric_summaries())


def metric_data(name: str) -> MetricData | None:
    """Returns `(count, total, latest samples)`, or `None` if there are none. A sample is `(time, value)`."""
    return _XLAC.metric_summaries().get(name)


def clear_counters() -> None:
    """Sets every counter to zero."""
    _XLAC.clear_counters()


def clear_metrics() -> None:
    """Forgets every metric's samples."""
    _XLAC.clear_metrics()


def clear_all() -> None:
    """Clears the counters and the metrics."""
    clear_counters()
    clear_metrics()


def executed_fallback_ops() -> list[str]:
    """Returns the operators that ran on PyTorch's CPU kernels, such as `["aten::nonzero"]`."""
    return [name for name in counter_names() if "::" in name and not name.startswith("xla::")]


def metrics_report() -> str:
    """Returns every metric and counter as text."""
    return _report(counter_names(), metric_names())


def short_metrics_report(
    counter_names: Iterable[str] | None = None, metric_names: Iterable[str] | None = None
) -> str:
    """Returns the named counters and metrics, by default the main ones, and every fallback, as text."""
    counters = [*(counter_names or _HEADLINE_COUNTERS), *executed_fallback_ops()]
    return _report(dict.fromkeys(counters), metric_names or _HEADLINE_METRICS)


def _report(counters: Iterable[str], metrics: Iterable[str]) -> str:
    values, summaries = _XLAC.counter_values(), _XLAC.metric_summaries()
    sections = [_describe(name, summaries[name]) for name in metrics if name in summaries]
    sections += [f"Counter: {name}\n  Value: {values[name]}\n" for name in counters if name in values]
    return "".join(sections)


def _describe(name: str, data: MetricData) -> str:
    count, total, samples = data
    show = _duration if name.endswith("Time") else _size
    ordered = sorted(value for _, value in samples)
    lines = [f"Metric: {name}", f"  TotalSamples: {count}", f"  Accumulator: {show(total)}"]
    if (seconds := samples[-1][0] - samples[0][0]) > 0:
        lines.append(f"  ValueRate: {show(sum(ordered) / seconds)} / second")
        lines.append(f"  Rate: {len(samples) / seconds:g} / second")
    percentiles = (f"{percent}%={show(ordered[len(ordered) * percent // 100])}" for percent in _PERCENTILES)
    return "\n".join([*lines, f"  Percentiles: {'; '.join(percentiles)}\n"])


def _duration(nanoseconds: float) -> str:
    """As in `01s234ms567.890us`, the notation that tools which read torch_xla's reports expect."""
    text, rest = "", nanoseconds / 1000
    for unit, microseconds, digits in (
        ("d", 864e8, 2),
        ("h", 36e8, 2),
        ("m", 6e7, 2),
        ("s", 1e6, 2),
        ("ms", 1e3, 3),
    ):
        whole, rest = divmod(rest, microseconds)
        if whole or text:
            text += f"{int(whole):0{digits}}{unit}"
    return f"{text}{rest:07.3f}us"


def _size(byte_count: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if byte_count < 1024:
            return f"{byte_count:.2f}{unit}"
        byte_count /= 1024
    return f"{byte_count:.2f}TB"
