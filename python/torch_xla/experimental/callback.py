"""Tells a program when a tensor has been computed, so that it need not wait."""

import threading
from collections.abc import Callable

import torch

from torch_xla import _XLAC


def on_ready_callback(tensor: torch.Tensor, callback: Callable[[torch.Tensor], object]) -> None:
    """Calls `callback(tensor)` on a new thread once the tensor, and all else that is recorded, has been computed.

    Work that is still pending is launched, so call this after the step ends. The callback also comes after a
    program that failed, and reading the tensor then raises. Its own exception goes to `threading.excepthook`.
    """
    if not (isinstance(tensor, torch.Tensor) and tensor.device.type == "xla"):
        got = f"one on {tensor.device}" if isinstance(tensor, torch.Tensor) else f"a {type(tensor).__name__}"
        raise TypeError(f"on_ready_callback: expected an xla tensor, but got {got}")
    if not callable(callback):
        raise TypeError(f"on_ready_callback: a {type(callback).__name__} is not callable")
    if _XLAC.depends_on_placeholder(tensor):
        raise ValueError(
            "on_ready_callback: the tensor depends on a placeholder, so it will never be computed"
        )
    _XLAC.flush()

    def call_when_ready() -> None:
        _XLAC.settle()
        callback(tensor)

    threading.Thread(target=call_when_ready, name="xla-on-ready").start()


def on_ready_event(tensor: torch.Tensor) -> threading.Event:
    """Returns an event that is set when `on_ready_callback` would call back."""
    ready = threading.Event()
    on_ready_callback(tensor, lambda _: ready.set())
    return ready
