"""What vLLM and torchprime wrap their use of JAX in, so that the runtime gets the accelerator first."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from torch_xla import _XLAC
from torch_xla._internal.interop import jax_lowering

_P = ParamSpec("_P")
_R = TypeVar("_R")


def jax_import_guard() -> None:
    """Starts the runtime. Call it before JAX's first use of a device, or JAX takes the accelerator for itself."""
    _XLAC.describe_plugin()


def jax_env_context() -> AbstractContextManager[None]:
    """Returns a context in which JAX may start beside the runtime on a TPU of several slices."""
    return jax_lowering.beside_the_runtime()


def requires_jax(func: Callable[_P, _R]) -> Callable[_P, _R]:
    """Returns the function, which calls `jax_import_guard` first, runs in `jax_env_context`, and raises without JAX."""

    @functools.wraps(func)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        jax_import_guard()
        with jax_env_context():
            jax_lowering.import_jax(getattr(func, "__name__", "the function"))
            return func(*args, **kwargs)

    return guarded


def maybe_get_jax(log: bool = True) -> Any:
    """Returns the module `jax`, after `jax_import_guard`, or `None` if it is not installed. `log` has no effect."""
    jax_import_guard()
    return jax_lowering.import_jax("maybe_get_jax") if jax_lowering.has_jax() else None
