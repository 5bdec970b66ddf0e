"""Keeps a function's old name working, with one warning in the log."""

import functools
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


def deprecated(
    module: ModuleType, new: Callable[_P, _R], old_name: str | None = None, extra_msg: str | None = None
) -> Callable[_P, _R]:
    """Returns a function that calls `new`, and warns at its first call that `module.old_name` is deprecated.

    The old name is by default the new one. `extra_msg` ends the warning.
    """
    old = f"{module.__name__}.{old_name or new.__name__}"
    unsaid = [f"{old} is deprecated. Use {new.__module__}.{new.__name__} instead. {extra_msg or ''}".rstrip()]

    @functools.wraps(new)
    def warn_and_call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if unsaid:
            logging.getLogger(__name__).warning("%s", unsaid.pop())
        return new(*args, **kwargs)

    return warn_and_call


def mark_deprecated(
    new: Callable[_P, _R], extra_msg: str | None = None
) -> Callable[[Callable[..., Any]], Callable[_P, _R]]:
    """Returns a decorator that replaces a function with a deprecated name for `new`."""
    return lambda old: deprecated(sys.modules[old.__module__], new, old.__name__, extra_msg)


def register_deprecated(module: ModuleType, new: Callable[..., Any]) -> None:
    """Adds `new` to the module, under its own name, as a deprecated way to call it."""
    setattr(module, new.__name__, deprecated(module, new))
