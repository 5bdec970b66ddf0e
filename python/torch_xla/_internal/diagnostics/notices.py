"""Hands the core's notices to the user: warnings, `PT_XLA_DEBUG`'s explanations, and saved graphs."""

import enum
import os
import sys
import warnings

from torch_xla import _XLAC
from torch_xla._internal.base import settings
from torch_xla._internal.diagnostics import locations, modules
from torch_xla._internal.replicas import world


class _Topic(enum.IntEnum):
    WARNING = 0
    EXPLANATION = 1
    GRAPH = 2


def install() -> None:
    _XLAC.set_listener(_report, _origin, lambda: modules.current().encode(errors="backslashreplace"))


def _origin() -> tuple[bytes, bytes, bytes, int]:
    """A file's name need not be valid Unicode, but a program's text must."""
    *names, line = locations.origin()
    scope, function, file = (str(name).encode(errors="backslashreplace") for name in names)
    return scope, function, file, line


def _report(topic: int, notice: bytes) -> None:
    text = notice.decode(errors="backslashreplace")
    if topic == _Topic.WARNING:
        warnings.warn(text, stacklevel=1)
    elif topic == _Topic.GRAPH:
        _append(
            _own_file(settings.text("XLA_SAVE_TENSORS_FILE") or os.devnull),
            f"# {locations.users_line()}\n{text}\n",
        )
    else:
        place = world.place()
        rank = f" (rank {place.rank})" if place.size > 1 else ""
        line = f"Lazuli{rank}: {locations.users_line()}: {text}\n"
        if path := settings.text("PT_XLA_DEBUG_FILE"):
            _append(path, line)
        else:
            sys.stderr.write(line)


def _own_file(path: str) -> str:
    """As in torch_xla 2.9, the name ends with the rank."""
    return f"{path}.{world.place().rank}"


def _append(path: str, text: str) -> None:
    try:
        with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
    except OSError as error:
        warnings.warn(f"cannot write debugging output to {path}: {error.strerror}", stacklevel=1)
