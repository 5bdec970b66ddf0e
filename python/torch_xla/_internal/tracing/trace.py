"""One run of a function on proxies, whose records become a function of the program.

The tensors that the function closes over get proxies too, as it first uses each. So its autograd graph ends at the
trace's edge, its writes can be seen, and a kept trace reads their values of the day.
"""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import TorchFunctionMode

from torch_xla import _XLAC
from torch_xla._internal.base.milestones import Milestone
from torch_xla._internal.device import device_module
from torch_xla._internal.tracing.structure import is_on_device


@contextlib.contextmanager
def keeping_placeholder_errors() -> Iterator[None]:
    """TorchScript turns whatever an operator raises into a plain `RuntimeError`. This gives that one its type back."""
    before = _XLAC.placeholder_error_count()
    try:
        yield
    except RuntimeError as error:
        if type(error) is RuntimeError and _XLAC.placeholder_error_count() != before:
            raise _XLAC.PlaceholderError(*error.args) from None
        raise


def handle_of(tensor: Tensor) -> int:
    return _XLAC._get_tensors_handle([tensor])[0]


def placeholder_like(tensor: Tensor, *, is_sliced: bool = False) -> Tensor:
    """Dense, and with the tensor's strides if those are. A slice is along the first dimension."""
    if is_sliced or not torch.ops.aten.is_non_overlapping_and_dense(tensor):
        made = torch.empty(tensor.shape[is_sliced:], dtype=tensor.dtype, device=tensor.device)
    else:
        made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    # Marked afterwards, it would be an operator's result, and a recomputation would reach past it.
    if not is_sliced and (sharding := marked_sharding(tensor)) is not None:
        _XLAC.mark_sharding(made, sharding)
    _XLAC.make_placeholder(made)
    return made


def marked_sharding(tensor: Tensor) -> "_XLAC.Sharding | None":
    return _XLAC.sharding_of(tensor) if _XLAC.is_spmd() and _XLAC.is_marked(tensor) else None


@contextlib.contextmanager
def forked_generator(device: torch.device, state: Tensor | None = None) -> Iterator[None]:
    """Random ops start from `state`, if there is one, and the device's generator is left as it was."""
    generator = _XLAC.default_generator(device.index)
    before = generator.get_state()
    if state is not None:
        generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(before)


@dataclasses.dataclass(frozen=True)
class Captured:
    """A function of the program, and the values that it takes after its parameters."""

    function: "_XLAC.Function"
    constants: list[Tensor]

    def call(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        return _XLAC.call(self.function, [*arguments, *self.constants])


class Input:
    """The placeholder is the parameter, and the function gets the proxy, which it may write to."""

    def __init__(self, key: int, placeholder: Tensor, requires_grad: bool, is_leaf: bool) -> None:
        self.key = key
        self.placeholder = placeholder
        with torch.enable_grad():
            self.root = placeholder.clone().requires_grad_(requires_grad)
            self.proxy = self.root if is_leaf else self.root.clone()
        self.requires_grad = requires_grad
        self._handle, self._version = handle_of(self.proxy), self.proxy._version

    @property
    def is_written(self) -> bool:
        return handle_of(self.proxy) != self._handle

    @property
    def has_new_version(self) -> bool:
        """Autograd does not see every write: not those through `.data`, nor batch norm's to its statistics."""
        return self.proxy._version != self._version


class Trace(TorchFunctionMode):
    """As a context manager, it gives operators the proxies of the tensors that are older than the trace."""

    def __init__(self, device: torch.device, promoted: Collection[int], outer: "Trace | None") -> None:
        super().__init__()
        self.device = device
        self.closures: list[tuple[Tensor, Input]] = []
        self._promoted, self._outer = promoted, outer
        # By id. The entry holds the tensor, so that its id stays its own.
        self._proxies: dict[int, tuple[Tensor, Tensor]] = {}
        self._closure_of: dict[int, Tensor] = {}
        # Storages get their addresses in rising order.
        self._first_address = _XLAC._xla_get_tensor_id(torch.empty(1, device=device))

    def input(self, key: int, like: Tensor, *, is_sliced: bool = False, is_copy: bool = False) -> Input:
        """An input whose key is among the promoted needs a gradient, even if `like` does not."""
        like = like if self._outer is None else self._outer.lift(like)
        # An inference tensor would have no version. A closure may first be used under `vmap`, which refuses new leaves.
        with (
            torch._C.DisableTorchFunction(),
            torch.inference_mode(False),
            temporarily_clear_interpreter_stack(),
        ):
            requires_grad = like.requires_grad or key in self._promoted
            is_leaf = not requires_grad or (like.is_leaf and like.requires_grad and not is_copy)
            return Input(key, placeholder_like(like, is_sliced=is_sliced), requires_grad, is_leaf)

    def bind(self, tensor: Tensor, proxy: Tensor) -> None:
        """Makes operators use `proxy` in place of `tensor`, until the trace ends."""
        self._proxies[id(tensor)] = tensor, proxy
        self._closure_of[id(proxy)] = tensor

    def close_over(self, tensor: Tensor) -> Tensor:
        """Makes the tensor an input, and returns its proxy."""
        made = self.input(id(tensor), tensor)
        self.closures.append((tensor, made))
        self.bind(tensor, made.proxy)
        return made.proxy

    def lift(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.lift, value))
        if known := self._proxies.get(id(value)):
            return known[1]
        return self.close_over(value) if is_on_device(value) and self._is_older(value) else value

    def _is_older(self, tensor: Tensor) -> bool:
        return _XLAC._xla_get_tensor_id(tensor) < self._first_address

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if (
            isinstance(generator := kwargs.get("generator"), torch.Generator)
            and generator.device.type == "xla"
        ):
            raise ValueError(
                "a traced function's random ops use the device's default generator, and take no other"
            )
        result = func(*self.lift(args), **{name: self.lift(value) for name, value in kwargs.items()})
        # `self.count += 1` stores its result, which must not be a proxy.
        return self._closure_of.get(id(result), result)

    def backward(self, results: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        """Leaves each input's gradient in its `root.grad`."""
        self._check_graph_stays_inside(results)
        # `torch.autograd.backward` would suspend this mode, which a checkpoint's recomputation needs.
        with self, torch.autocast("xla", enabled=False):
            torch.autograd.graph._engine_run_backward(
                tuple(results), tuple(grads), False, False, (), allow_unreachable=True, accumulate_grad=True
            )

    def _check_graph_stays_inside(self, results: Sequence[Tensor]) -> None:
        seen: set[Any] = {None}
        todo = [result.grad_fn for result in results]
        while todo:
            if (node := todo.pop()) in seen:
                continue
            seen.add(node)
            assert node is not None
            todo += (following for following, _ in node.next_functions)
            leaf = node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]
            if leaf is not None and (not is_on_device(leaf) or self._is_older(leaf)):
                raise RuntimeError(
                    f"a traced function cannot give a gradient to the tensor of shape {list(leaf.shape)} on "
                    f"{leaf.device} that it uses; pass it as an argument, on {self.device}"
                )

    def capture(self, parameters: Sequence[Tensor], results: Sequence[Tensor], span: range) -> Captured:
        return Captured(*_XLAC.capture(parameters, results, span.start, span.stop))

    def is_random(self, captured: Captured, parameters: Sequence[Tensor]) -> bool:
        generator = _XLAC.default_generator(self.device.index)
        before = _XLAC.generator_state(generator)
        captured.call(parameters)
        return _XLAC.generator_state(generator) != before


class _Current(threading.local):
    trace: Trace | None = None


_current = _Current()


def current_trace() -> Trace:
    assert _current.trace is not None
    return _current.trace


def lifted(values: Any) -> Any:
    """What operators would be given for these. For the extension's own functions, which no mode sees."""
    return values if _current.trace is None else _current.trace.lift(values)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    autograd: Any = torch._C._autograd
    with contextlib.ExitStack() as undo:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            undo.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


@contextlib.contextmanager
def tracing(device: torch.device, promoted: Collection[int] = ()) -> Iterator[Trace]:
    Milestone.FIRST_TRACE.reach()
    with contextlib.ExitStack() as undo:
        undo.enter_context(device_module.device(device))
        undo.enter_context(forked_generator(device))
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # Hooks around the call, such as a checkpoint's, are for what the call saves and not for the trace.
        undo.enter_context(without_saved_tensor_hooks())
        host_state = torch.default_generator.get_state()
        _XLAC.begin_trace()
        undo.callback(_XLAC.end_trace)
        undo.callback(setattr, _current, "trace", _current.trace)
        _current.trace = Trace(device, promoted, _current.trace)
        yield _current.trace
    if not torch.equal(host_state, torch.default_generator.get_state()):
        warnings.warn(
            "a traced function ran random ops on the CPU, and will use the same numbers each time; run them on "
            "the device",
            stacklevel=1,
        )


def lift_function_arguments(unwrap: Callable[[Any], Any], arguments: Any) -> Any:
    """`Function.apply` shows its arguments to no mode, but passes them all through `unwrap`."""
    return lifted(unwrap(arguments))
