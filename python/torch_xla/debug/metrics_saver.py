"""Appends the metrics report to a file. With `XLA_METRICS_FILE` set, the end of every step does so."""

import itertools
import os
import sys
import threading

from torch_xla._internal.base import settings
from torch_xla._internal.replicas import world
from torch_xla.debug import metrics

_numbers = itertools.count(1)
_writing = threading.Lock()


def save_metrics(metrics_file: str | os.PathLike[str] | None = None) -> None:
    """Appends a line `[MetricsData; step=N]`, where N counts the reports, and `metrics_report()`.

    Args:
        metrics_file: A path, `STDOUT` or `STDERR`. By default `XLA_METRICS_FILE`, to which each of several ranks
            adds `.RANK`. With neither, nothing is written.
    """
    if not (destination := metrics_file or settings.text("XLA_METRICS_FILE")):
        return
    with _writing:
        text = f"[MetricsData; step={next(_numbers)}]\n{metrics.metrics_report()}\n"
        if destination in ("STDOUT", "STDERR"):
            print(text, end="", file=sys.stdout if destination == "STDOUT" else sys.stderr, flush=True)
            return
        if not metrics_file and (place := world.place()).size > 1:
            destination = f"{destination}.{place.rank}"
        with open(os.path.expanduser(destination), "a", encoding="utf-8") as file:
            file.write(text)
