"""Moves tensors between the device's memory and the host's. They stay xla tensors, with the same values."""

import functools
import warnings
from collections.abc import Callable

from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.device.wrappers import stored_tensors


def say_if_it_saves_nothing() -> None:
    """A step that is being planned may be for another device."""
    if not _XLAC.has_host_memory() and not _XLAC.in_dry_run():
        _warn_once()


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"Offloading saved nothing: the {_XLAC.started_device_type()} device has no memory on the host apart from "
        "its own, so the tensors stay where they are. Their values are the same.",
        stacklevel=1,
    )


def offload_(tensor: Tensor) -> None:
    """Moves all of the tensor's storage. Its next write brings it back."""
    for stored in stored_tensors(tensor):
        say_if_it_saves_nothing()
        if stored.numel() > 1:  # XLA does not move single numbers.
            _XLAC.offload(stored)


def fetch_(tensor: Tensor) -> None:
    for stored in stored_tensors(tensor):
        _XLAC.fetch(stored)


def moved_copy(move: Callable[[Tensor], None], tensor: Tensor) -> Tensor:
    """A clone shares the value, so only the move costs anything."""
    copy = tensor.detach().clone()
    move(copy)
    return copy
