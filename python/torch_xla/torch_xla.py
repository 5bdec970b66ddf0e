"""Devices and steps. These functions are also attributes of the `torch_xla` package."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import torch

from torch_xla import _XLAC, runtime
from torch_xla._internal.device.indices import DeviceLike, index_of
from torch_xla._internal.steps import step_closures, step_hooks, unmarked_steps
from torch_xla.debug import metrics_saver
from torch_xla.distributed import xla_multiprocessing

_P = ParamSpec("_P")
_R = TypeVar("_R")


def device(index: int | None = None) -> torch.device:
    """Returns the current XLA device, and starts the runtime if need be.

    Given an index, it first makes that device the current one.
    """
    if index is None:
        _XLAC.check_device(_XLAC.current_device())
    else:
        _XLAC.set_default_device(index_of(index))
    return torch.device("xla", _XLAC.current_device())


def devices() -> list[torch.device]:
    """Returns the XLA devices that this process can use."""
    return [torch.device("xla", index) for index in range(device_count())]


def real_devices() -> list[str]:
    """Returns the hardware behind `devices()`, such as `["CPU:0"]`."""
    return [f"{runtime.device_type()}:{index}" for index in range(device_count())]


def device_count() -> int:
    """Returns the number of XLA devices that this process can use."""
    return _XLAC.device_count()


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """Ends the step: launches all that has been recorded, and then runs the step closures.

    Args:
        wait: Also wait for the program to finish, and raise any fault that it found in the data.
        reset_scope: Has no effect.
    """
    _end_step(_XLAC.flush, wait)


def _end_step(flush: Callable[[], None], wait: bool = False) -> None:
    _XLAC.count("MarkStep")
    unmarked_steps.note_marker()
    flush()
    if wait:
        _XLAC.wait()
    step_closures.run()
    step_hooks.run()
    metrics_saver.save_metrics()


def launch(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    """Calls `fn(rank, *args)` in one process for each device, and waits for them all.

    Under `torchrun`, or with `debug_single_process`, it calls it in this process instead. See
    `torch_xla.distributed.xla_multiprocessing.spawn`.
    """
    xla_multiprocessing.spawn(fn, args, 1 if debug_single_process else None, start_method=start_method)


def manual_seed(seed: int, device: DeviceLike = None) -> None:
    """Seeds one device's generator, by default the current one's. `torch.manual_seed` seeds them all."""
    _XLAC.default_generator(index_of(device)).manual_seed(int(seed))


_compile_options: dict[str, bool | int | str] = {}


def set_custom_compile_options(options: Mapping[str, Any]) -> None:
    """Overrides XLA's flags for the programs to come. Each call replaces the last, so `{}` restores the defaults.

    Raises:
        ValueError: If XLA rejects a name or a value.
    """
    global _compile_options
    converted = {
        name: value if isinstance(value, int) else os.path.expanduser(str(value))
        for name, value in options.items()
    }
    _XLAC.set_compile_options(converted)
    _compile_options = converted


# By function and by name, so that `compile(f)` may be written inside the loop.
_graphs_of_function: weakref.WeakKeyDictionary[Callable[..., Any], set[str]] = weakref.WeakKeyDictionary()
_graphs_of_name: dict[str, set[str]] = {}


class _Step:
    """A context manager, and a decorator, that makes its body one step."""

    def __init__(
        self, full_graph: bool, name: str | None, max_graphs: int | None, options: Mapping[str, Any] | None
    ) -> None:
        if max_graphs is not None and max_graphs < 1:
            raise ValueError(f"max_different_graphs must be at least 1, but got {max_graphs}")
        self._full_graph, self._name, self._max_graphs, self._options = full_graph, name, max_graphs, options
        self._graphs = _graphs_of_name.setdefault(name, set()) if name and max_graphs else set()
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        name = self._name or getattr(function, "__name__", type(function).__name__)
        graphs = self._graphs
        if self._max_graphs and not self._name:
            with contextlib.suppress(TypeError):  # Not every callable can be a weak key.
                graphs = _graphs_of_function.setdefault(function, set())

        @functools.wraps(function, updated=())
        def run_as_step(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with self._region(name, graphs):
                return function(*args, **kwargs)

        return run_as_step

    def __enter__(self) -> None:
        region = self._region(self._name or "this step", self._graphs)
        region.__enter__()
        self._entered.append(region)

    def __exit__(self, *exception: Any) -> bool | None:
        return self._entered.pop().__exit__(*exception)

    @contextlib.contextmanager
    def _region(self, name: str, graphs: set[str]) -> Iterator[None]:
        if _XLAC.in_step():
            yield
            return
        _XLAC.flush()
        with contextlib.ExitStack() as undo:
            if self._options is not None:
                undo.callback(set_custom_compile_options, _compile_options)
                set_custom_compile_options({**_compile_options, **self._options})
            if self._full_graph:
                _XLAC.forbid_flush(f"{name} was compiled with full_graph=True")
            _XLAC.set_in_step(True)
            try:
                yield
            finally:
                _XLAC.set_in_step(False)
                _XLAC.forbid_flush(None)
                _end_step(_XLAC.flush_compiled)
        self._count_graph(name, graphs)

    def _count_graph(self, name: str, graphs: set[str]) -> None:
        graph = _XLAC.last_flushed() if self._max_graphs else None
        if graph is None or graph in graphs:
            return
        if len(graphs) == self._max_graphs:
            raise RuntimeError(
                f"{name} recorded more than max_different_graphs={self._max_graphs} different graphs; look for "
                "shapes or control flow that change between calls"
            )
        graphs.add(graph)


@overload
def compile(
    f: Callable[_P, _R],
    full_graph: bool = ...,
    name: str | None = ...,
    max_different_graphs: int | None = ...,
    custom_compile_options: Mapping[str, Any] | None = ...,
) -> Callable[_P, _R]: ...


@overload
def compile(
    f: None = ...,
    full_graph: bool = ...,
    name: str | None = ...,
    max_different_graphs: int | None = ...,
    custom_compile_options: Mapping[str, Any] | None = ...,
) -> _Step: ...


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    custom_compile_options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Makes each call of `f` one step, compiled at once. Without `f`, the result is a decorator and a context manager.

    Work recorded earlier is launched first, so that it is no part of the step's program. The step ends even if
    its body raises. A step inside another is simply part of the outer one.

    Args:
        f: A function or module.
        full_graph: Raise at any line that would split the step, such as a read of a pending value.
        name: For error messages. Steps of one name share their count of graphs.
        max_different_graphs: Raise after a call that takes the number of different programs beyond this.
        custom_compile_options: XLA flags for this step alone. See `set_custom_compile_options`.
    """
    as_step = _Step(full_graph, name, max_different_graphs, custom_compile_options)
    return as_step if f is None else as_step(f)


def step() -> _Step:
    """Returns a context manager, also usable as a decorator, that makes its body one step."""
    return compile()
