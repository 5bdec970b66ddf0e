"""The compiler that what is being recorded is for.

Lowerings learn that only at the flush. But a kernel or a JAX function is text from the moment that it is recorded.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Literal

from torch_xla import _XLAC


@dataclasses.dataclass(frozen=True)
class Platform:
    """`name` is as JAX spells it. Every compiler but a GPU's or a TPU's counts as the CPU's."""

    name: Literal["cpu", "cuda", "tpu"]
    model: str = ""
    cores: int | None = None
    compute_capability: int | None = None  # As in 90, for CUDA.


_imagined: Platform | None = None


def current() -> Platform:
    """Starts the runtime, unless a step is being planned for a device that is absent."""
    return _imagined or _running()


def planned() -> Platform | None:
    return _imagined


@contextlib.contextmanager
def imagined(platform: Platform | None) -> Iterator[None]:
    global _imagined
    before, _imagined = _imagined, platform
    try:
        yield
    finally:
        _imagined = before


@functools.cache
def _running() -> Platform:
    """As `backends/selection.cpp` chooses, but a plugin that wraps the CPU's knows no vendor's custom calls."""
    plugin = _XLAC.describe_plugin()
    names = (
        plugin.get("platform_name"),
        plugin.get("lazuli_compiler"),
        str(_XLAC.started_device_type()).lower(),
    )
    if "cpu" in names:
        return Platform("cpu")
    if "cuda" in names:
        capability = str(_XLAC.device_attributes(0).get("compute_capability", "")).replace(".", "")
        return Platform(
            "cuda", _XLAC.device_kind(0), None, int(capability) if capability.isdecimal() else None
        )
    return Platform("tpu", _XLAC.device_kind(0), 1) if "tpu" in names else Platform("cpu")
