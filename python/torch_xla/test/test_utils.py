"""Progress lines, TensorBoard summaries, and tests in processes of their own."""

import functools
import importlib
import importlib.util
import multiprocessing
import os
import time
import unittest
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, SupportsFloat

import torch

from torch_xla import runtime
from torch_xla.debug import metrics, metrics_compare_utils


def mp_test(func: Callable[..., object]) -> Callable[..., int | None]:
    """Decorates a test so that it runs in a forked process, which can use the device if this one has not.

    A method of `unittest.TestCase` fails if the process does. Any other function returns the exit status.
    """

    def run_in_child(*args: Any, **kwargs: Any) -> None:
        torch.set_num_threads(1)  # OpenMP hangs in a child whose parent has used it.
        func(*args, **kwargs)

    @functools.wraps(func)
    def run(*args: Any, **kwargs: Any) -> int | None:
        process = multiprocessing.get_context("fork").Process(target=run_in_child, args=args, kwargs=kwargs)
        process.start()
        process.join()
        if not (args and isinstance(args[0], unittest.TestCase)):
            return process.exitcode
        args[0].assertEqual(process.exitcode, 0, "the test's process failed; see its standard error")
        return None

    return run


def get_summary_writer(logdir: str | os.PathLike[str] | None) -> Any:
    """Returns a `SummaryWriter` of `tensorboardX`, or else of PyTorch, or `None` if there is no `logdir`."""
    if not logdir:
        return None
    module = "tensorboardX" if importlib.util.find_spec("tensorboardX") else "torch.utils.tensorboard"
    try:
        writer_type = importlib.import_module(module).SummaryWriter
    except ImportError as error:
        raise ImportError("get_summary_writer needs the package tensorboardX or tensorboard") from error
    writer = writer_type(log_dir=os.path.expanduser(logdir))
    write_to_summary(writer, 0, {"TensorboardStartTimestamp": time.time()})
    return writer


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    """Writes these scalars, unless the writer is `None`.

    `write_xla_metrics` adds the metrics report's numbers, and `aten_ops_sum`, the number of fallbacks.
    """
    if summary_writer is None:
        return
    scalars = dict(dict_to_write or {})
    if write_xla_metrics:
        numbers = metrics_compare_utils.parse_metrics_report(metrics.metrics_report())
        scalars |= numbers
        scalars["aten_ops_sum"] = sum(value for name, value in numbers.items() if name.startswith("aten::"))
    for name, value in scalars.items():
        summary_writer.add_scalar(name, value, global_step)


def close_summary_writer(summary_writer: Any) -> None:
    """Flushes and closes the writer, unless it is `None`."""
    if summary_writer is not None:
        summary_writer.flush()
        summary_writer.close()


def now(format: str = "%H:%M:%S") -> str:
    """Returns the local time in a format of `strftime`."""
    return datetime.now().strftime(format)


def print_training_update(
    device: object,
    step: int,
    loss: SupportsFloat,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    """Prints a line about a training step, and writes the two rates, in examples a second, to the writer."""
    rates = {"Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print_update("Training", device, Epoch=epoch, Step=step, Loss=f"{loss:.5f}", **rates)
    write_to_summary(summary_writer, step, {"examples/sec": rate, "average_examples/sec": global_rate})


def print_test_update(
    device: object, accuracy: SupportsFloat | None, epoch: int | None = None, step: int | None = None
) -> None:
    """Prints a line about an evaluation."""
    shown = None if accuracy is None else f"{accuracy:.2f}"
    _print_update("Test", device, Step=step, Epoch=epoch, Accuracy=shown)


def _print_update(phase: str, device: object, **fields: object) -> None:
    fields = {"Device": f"{device}/{runtime.global_ordinal()}", **fields, "Time": now()}
    shown = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
    print(f"| {phase} {shown}", flush=True)
