"""Small helpers that training scripts know as `xu`."""

import contextlib
import functools
import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, Self, TypeVar

from torch_xla._internal.data import nested
from torch_xla._internal.data.nested import DataWrapper as DataWrapper

_T = TypeVar("_T")

_TRUE_WORDS = ("1", "ON", "TRUE", "Y", "YES")
_FALSE_WORDS = ("", "0", "OFF", "FALSE", "N", "NO")


class Cleaner:
    """Calls `func()` when it becomes garbage."""

    def __init__(self, func: Callable[[], object]) -> None:
        self.func = func

    def __del__(self) -> None:
        self.func()


class LazyProperty(Generic[_T]):
    """Calls `gen_fn()` when `value` is first read, and keeps the result."""

    def __init__(self, gen_fn: Callable[[], _T]) -> None:
        self._generate = gen_fn

    @functools.cached_property
    def value(self) -> _T:
        return self._generate()


class TmpFolder:
    """A new folder, at the path `name`, that is removed with its contents when this object is."""

    def __init__(self) -> None:
        self.name = tempfile.mkdtemp()
        self.cleaner = Cleaner(functools.partial(_remove_folder, self.name, os.getpid()))


def _remove_folder(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker's copy must not take the folder from its parent.
        shutil.rmtree(path, ignore_errors=True)


class _Batches:
    """Each `for` loop starts afresh, as over a `DataLoader`."""

    def __init__(self, make: Callable[[], Any], count: int) -> None:
        self._make, self._count, self._taken = make, count, 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> "_Batches":
        return _Pass(self._make, self._count)

    def __next__(self) -> Any:
        if self._taken >= self._count:
            raise StopIteration
        self._taken += 1
        return self._make()

    next = __next__


class _Pass(_Batches):
    """A loop that is given this goes on from where it stands."""

    def __iter__(self) -> Self:
        return self


def _itself(data: _T) -> _T:
    return data


class SampleGenerator(_Batches):
    """A stand-in for a `DataLoader` that gives `data` `sample_count` times."""

    def __init__(self, data: Any, sample_count: int) -> None:
        super().__init__(functools.partial(_itself, data), sample_count)


class FnDataGenerator(_Batches):
    """Gives `count` pairs of `x = gen_tensor(batch_size, *dims)` and `func(x)`. `dims` is `[1]` by default."""

    def __init__(
        self,
        func: Callable[[Any], Any],
        batch_size: int,
        gen_tensor: Callable[..., Any],
        dims: Sequence[int] | None = None,
        count: int = 1,
    ) -> None:
        super().__init__(functools.partial(_labelled, func, gen_tensor, batch_size, *(dims or [1])), count)


def _labelled(label: Callable[[Any], Any], generate: Callable[..., Any], *sizes: int) -> tuple[Any, Any]:
    data = generate(*sizes)
    return data, label(data)


def as_list(t: Any) -> Any:
    """Returns a list or tuple as it is, and anything else in a list."""
    return t if isinstance(t, list | tuple) else [t]


def getenv_as(name: str, type: Callable[[str], Any], defval: Any = None) -> Any:
    """Returns `type(text)` of an environment variable, or `defval` if it is not set.

    A `bool` is written as a number, or as a word such as `true` or `off`.
    """
    if (text := os.environ.get(name)) is None:
        return defval
    try:
        if type is not bool:
            return type(text)
        word = text.strip().upper()
        return word in _TRUE_WORDS or (word not in _FALSE_WORDS and int(word) != 0)
    except ValueError as error:
        raise ValueError(f"{name} is {text!r}, which is no {getattr(type, '__name__', type)}") from error


def check_env_flag(name: str, default: str = "") -> bool:
    """Returns whether an environment variable is `1`, `on`, `true`, `y` or `yes`, in either case."""
    return os.environ.get(name, default).strip().upper() in _TRUE_WORDS


def for_each_instance(value: Any, select_fn: Callable[[Any], object], fn: Callable[[Any], object]) -> None:
    """Calls `fn` once on each object that `select_fn` accepts, in any nesting of containers and attributes."""
    for item in nested.find_selected(value, select_fn):
        fn(item)


def for_each_instance_rewrite(
    value: Any, select_fn: Callable[[Any], object], fn: Callable[[Any], Any]
) -> Any:
    """Returns `value` with `fn(x)` in place of each `x` that `select_fn` accepts.

    Containers keep their types, and those in which nothing changes are not copied.
    """
    return nested.map_selected(value, select_fn, fn)


def shape(inputs: Any) -> list[int]:
    """Returns the sizes of nested lists and tuples, which must not be ragged."""
    if not isinstance(inputs, list | tuple):
        return []
    first, *others = [shape(item) for item in inputs] or [[]]
    for other in others:
        if other != first:
            raise ValueError(f"shape: one item has the shape {first}, and another {other}")
    return [len(inputs), *first]


def flatten_nested_tuple(inputs: Any) -> tuple[Any, ...]:
    """Returns the leaves of nested lists and tuples, in order."""
    if not isinstance(inputs, list | tuple):
        return (inputs,)
    return tuple(leaf for item in inputs for leaf in flatten_nested_tuple(item))


def list_copy_append(ilist: Iterable[_T], item: _T) -> list[_T]:
    """Returns a new list with `item` at the end."""
    return [*ilist, item]


def null_print(*args: object, **kwargs: object) -> None:
    """Takes the arguments of `print`, and discards them."""


def eprint(*args: object, **kwargs: Any) -> None:
    """Prints to standard error."""
    print(*args, file=sys.stderr, **kwargs)


def get_print_fn(debug: bool | None = None) -> Callable[..., None]:
    """Returns `eprint` if `debug`, by default the variable `DEBUG`, is true, and otherwise `null_print`."""
    return eprint if (getenv_as("DEBUG", bool) if debug is None else debug) else null_print


class TimedScope:
    """A context manager that gives `printfn` the message and the time of its body, as in `"load: 1.250ms"`.

    It does not wait for the device. A `printfn` of `None` stands for `get_print_fn()`.
    """

    def __init__(self, msg: str = "", printfn: Callable[[str], object] | None = eprint) -> None:
        self._message, self._print = msg, printfn or get_print_fn()
        self._error: object = None

    def __enter__(self) -> Self:
        self._start = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._error is None:
            self._print(f"{self._message}{(time.perf_counter() - self._start) * 1000:.3f}ms")

    def set_error(self, error: object) -> None:
        """Keeps the time from being printed."""
        self._error = error


def timed(fn: Callable[[], _T], msg: str = "", printfn: Callable[[str], object] | None = eprint) -> _T:
    """Returns `fn()`, which it calls in a `TimedScope`."""
    with TimedScope(msg, printfn):
        return fn()


def get_free_tcp_ports(n: int = 1) -> list[int]:
    """Returns `n` different ports that were free on the loopback interface a moment ago."""
    with contextlib.ExitStack() as held:
        probes = [held.enter_context(socket.socket()) for _ in range(n)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def parallel_work(num_workers: int, fn: Callable[..., _T], *args: Iterable[Any]) -> list[_T]:
    """Returns `list(map(fn, *args))`, computed on `num_workers` threads."""
    with ThreadPoolExecutor(num_workers) as workers:
        return list(workers.map(fn, *args))
