"""Launches each operator at once, in place of recording a step."""

import contextlib
from collections.abc import Iterator

from torch_xla import _XLAC


def eager_mode(enable: bool) -> None:
    """Turns eager mode on or off. Functions under `torch_xla.compile` or `torch.compile` still run as a whole."""
    _XLAC.set_eager(bool(enable))


def is_eager_mode() -> bool:
    """Whether eager mode is on."""
    return _XLAC.is_eager()


@contextlib.contextmanager
def eager_mode_context(enable: bool) -> Iterator[None]:
    """Turns eager mode on or off within the block."""
    before = is_eager_mode()
    eager_mode(enable)
    try:
        yield
    finally:
        eager_mode(before)
