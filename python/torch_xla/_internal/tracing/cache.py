"""Keeps traces, by all that could make a function record something else."""

import inspect
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.device import platforms
from torch_xla._internal.tracing.structure import Structure, is_on_device
from torch_xla._internal.tracing.trace import marked_sharding
from torch_xla._internal.tracing.traced import Traced

_TRACES_KEPT = 128


class TraceCache:
    """The traces of one function. The one that was used longest ago makes way."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Traced, Hashable]] = {}
        # The latest call on a flat list of tensors. Checking hundreds takes a tenth of the time of hashing them.
        self._latest: tuple[Hashable, Any, Traced] | None = None

    def get(self, key: Hashable, tensors: Sequence[Tensor], trace: Callable[[], Traced]) -> Traced:
        """`key` stands for the arguments that are not in `tensors`."""
        key = key, _signature(tensors), current_modes()
        traced, closures = self._entries.pop(key, (None, None))
        if traced is None or closures != _closures_signature(traced):
            traced = trace()
            closures = _closures_signature(traced)
            # An enclosing trace's values end with it.
            if any(
                map(_XLAC.depends_on_placeholder, [*traced.state, *traced.closures, *traced.body.constants])
            ):
                return traced
        self._entries[key] = traced, closures
        if len(self._entries) > _TRACES_KEPT:
            self._entries.pop(next(iter(self._entries)), None)
        return traced

    def call(self, function: Callable[[Any], Any], arguments: Any, key: Hashable = None) -> Any:
        """Returns `function(arguments)`, as one operator."""
        setting = (
            (key, len(arguments), current_modes())
            if type(arguments) is list and not _XLAC.is_spmd()
            else None
        )
        if (latest := self._latest) and latest[0] == setting and latest[1].check(*arguments):
            return latest[2](arguments)[1]
        structure, tensors = Structure.split(arguments)

        def trace() -> Traced:
            return Traced(lambda proxies: ([], function(structure.fill(proxies))), tensors)

        traced = self.get((key, structure.key), tensors, trace)
        is_flat = setting and len(tensors) == len(arguments) and all(map(operator.is_, tensors, arguments))
        if is_flat and tensors and not traced.closures and not _XLAC.is_tracing():
            self._latest = setting, _guards_for(tensors), traced
        return traced(tensors)[1]


_caches: weakref.WeakKeyDictionary[Any, dict[Any, TraceCache]] = weakref.WeakKeyDictionary()


def cache_of(function: Any) -> TraceCache:
    """Lasts as long as the function, or as the object of a method. It is empty each time for a builtin."""
    owner, method = (function.__self__, function.__func__) if inspect.ismethod(function) else (function, None)
    try:
        return _caches.setdefault(owner, {}).setdefault(method, TraceCache())
    except TypeError:
        return TraceCache()


def training_flags(module: torch.nn.Module) -> Hashable:
    return tuple(part.training for part in module.modules())


def _signature(tensors: Sequence[Tensor]) -> Hashable:
    types = tuple([(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in tensors])
    return (types, *(str(marked_sharding(x)) for x in tensors)) if _XLAC.is_spmd() else types


def _guards_for(tensors: Sequence[Tensor]) -> Any:
    """They check all that `_signature` has, and the tensors' classes."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def _closures_signature(traced: Traced) -> Hashable:
    closures = [*traced.state, *traced.closures]
    return _signature(closures) if all(map(is_on_device, closures)) else None


def current_modes() -> Hashable:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla"),
        torch.get_default_dtype(),
        _XLAC.matmul_precision(),
        _XLAC.current_device(),
        platforms.planned(),
    )
