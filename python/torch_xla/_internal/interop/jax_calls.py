"""Runs a JAX function as part of the program. JAX only traces it, and holds none of the data."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.device import platforms
from torch_xla._internal.interop import jax_lowering, mlir, mlir_bindings
from torch_xla._internal.tracing.structure import Structure

_TRACES_KEPT = 128
_Lowered = tuple[mlir.Imported, list[mlir.Type], Any]
_T = TypeVar("_T")


def call_jax(
    jax_func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    override_hash: Hashable = None,
) -> Any:
    """Records `jax_func(*args, **kwargs)` as one operator, which has no gradient. See `j2t_autograd` for one.

    The function gets JAX's tracers for the xla tensors, JAX's dtypes for PyTorch's, and other values as they are. It
    is traced once for each set of shapes and other values. `name` and `override_hash` have no effect. Pallas kernels
    in it are lowered for a TPU or a GPU, and run through Pallas's interpreter on other devices.
    """
    return traced("call_jax", jax_func, args, kwargs or {}).record()


@dataclasses.dataclass(frozen=True)
class Call:
    """A JAX function that is lowered for some tensors, and not yet recorded."""

    module: mlir.Imported
    types: list[mlir.Type]
    nesting: Any
    tensors: Sequence[Tensor]

    def record(self) -> Any:
        return self.nesting.unflatten(self.module.call(self.tensors, self.types) if self.types else [])


def traced(caller: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """For the platform that the program is for."""
    structure, tensors = Structure.split((tuple(args), dict(kwargs)))
    if any(isinstance(constant, Tensor) for constant in structure.constants):
        raise ValueError(f"{caller}: every tensor must be on the xla device")
    jax, platform = jax_lowering.import_jax(caller), platforms.current()
    key = platform, jax_lowering.modes(jax), structure.key, *mlir.types_of(tensors)
    lowered = _lowered.get(function, key, lambda: _lower(caller, function, structure, tensors))
    return Call(*lowered, tensors)


class Traces(Generic[_T]):
    """What was made of each function, for as long as that lives."""

    def __init__(self, hit_counter: str | None = None) -> None:
        self._hit_counter = hit_counter
        self._kept: weakref.WeakKeyDictionary[Any, dict[Hashable, _T]] = weakref.WeakKeyDictionary()

    def get(self, function: Callable[..., Any], key: Hashable, make: Callable[[], _T]) -> _T:
        traces: dict[Hashable, _T] = {}
        with contextlib.suppress(TypeError):  # Not every callable can be a weak key.
            traces = self._kept.setdefault(function, {})
        if key not in traces:
            if len(traces) >= _TRACES_KEPT:
                del traces[next(iter(traces))]
            traces[key] = make()
            _XLAC.count("JaxTrace")
        elif self._hit_counter:
            _XLAC.count(self._hit_counter)
        return traces[key]


_lowered = Traces[_Lowered]()


def _lower(
    caller: str, function: Callable[..., Any], structure: Structure, tensors: Sequence[Tensor]
) -> _Lowered:
    jax = jax_lowering.import_jax(caller)

    def to_jax(value: Any) -> Any:
        return jax_lowering.dtype_of(value) if isinstance(value, torch.dtype) else value

    def flat(*arrays: Any) -> Any:
        args, kwargs = jax.tree.map(to_jax, structure.fill(arrays))
        return function(*args, **kwargs)

    shapes = list(map(jax_lowering.shape_of, tensors))
    lowering = jax_lowering.lower(caller, jax.jit(flat, keep_unused=True), shapes, {}, platforms.current())
    results, nesting = jax.tree.flatten(lowering.results)
    return (
        mlir_bindings.import_module(lowering.module),
        [(x.shape, getattr(torch, x.dtype.name)) for x in results],
        nesting,
    )


def j2t_autograd(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a PyTorch function that runs the JAX function, with JAX's gradient. The backward pass runs it again."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        structure, tensors = Structure.split((args, kwargs))
        nesting: list[Structure] = []
        results = _WithJaxGradient.apply(passes(_Keyed(structure)), nesting, *tensors)
        return nesting[0].fill(results)

    @functools.lru_cache(_TRACES_KEPT)
    def passes(keyed: _Keyed) -> tuple[Callable[..., Any], Callable[..., Any]]:
        jax = jax_lowering.import_jax("j2t_autograd")

        def forward(*arrays: Any) -> Any:
            args, kwargs = keyed.structure.fill(arrays)
            return fn(*args, **kwargs)

        def backward(arrays: Sequence[Any], grads: Sequence[Any]) -> Any:
            def is_inexact(x: Any) -> Any:
                return jax.numpy.issubdtype(x.dtype, jax.numpy.inexact)

            _, pull = jax.vjp(lambda *x: list(filter(is_inexact, jax.tree.leaves(forward(*x)))), *arrays)
            # For complex numbers, PyTorch's gradient is the conjugate of JAX's.
            found = pull([grad.conj() for grad in grads if is_inexact(grad)])
            return [grad.conj() if is_inexact(x) else None for x, grad in zip(arrays, found, strict=True)]

        return forward, backward

    return call


class _Keyed:
    def __init__(self, structure: Structure) -> None:
        self.structure = structure

    def __hash__(self) -> int:
        return hash(self.structure.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self.structure.key == other.structure.key


class _WithJaxGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passes: Sequence[Callable[..., Any]], nesting: list[Structure], *tensors: Tensor
    ) -> Any:
        ctx.backward_pass = passes[1]
        ctx.save_for_backward(*tensors)
        structure, results = Structure.split(call_jax(passes[0], tensors))
        nesting.append(structure)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *call_jax(ctx.backward_pass, (ctx.saved_tensors, grads))
