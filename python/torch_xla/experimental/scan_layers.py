"""Runs layers of one kind as a loop, so that the program holds one of them."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from torch_xla._internal.tracing import loops
from torch_xla._internal.tracing.body import Saving
from torch_xla._internal.tracing.cache import cache_of, training_flags
from torch_xla._internal.tracing.modules import call_with, state_of
from torch_xla._internal.tracing.trace import handle_of, lifted
from torch_xla._internal.tracing.traced import CarryMismatchError

_Data = TypeVar("_Data")


@_disable_dynamo
def scan_layers(
    layers: Iterable[nn.Module],
    input_data: _Data,
    partition_fn: Callable[..., Any] | None = None,
    is_layer_pure: bool = False,
) -> _Data:
    """Passes the data through each layer in turn. A tuple is passed as separate arguments.

    Only the first layer's code and hooks run, with each layer's parameters and buffers, so the layers must differ
    in nothing else. Each must return its data in the form that it got it. `partition_fn` and `is_layer_pure` are
    `scan`'s `partition_fn` and `is_fn_pure`.

    Raises:
        ValueError: If the layers differ in their classes, or their tensors' names, shapes or dtypes.
    """
    layers = list(layers)
    if not layers:
        return input_data
    states = [state_of(layer) for layer in layers]
    _check_tensors_match(states)
    _check_code_matches(layers)
    saving = loops.saving_for(partition_fn)
    try:
        result: _Data = _scan(layers[0], states, input_data, saving, is_layer_pure)
    except CarryMismatchError:
        # Under autocast the first layer may take float32, and all the others bfloat16.
        result = layers[0](*_as_arguments(input_data))
        if len(layers) > 1:
            result = _scan(layers[0], states[1:], result, saving, is_layer_pure)
    return result


def _as_arguments(data: Any) -> tuple[Any, ...]:
    return data if isinstance(data, tuple) else (data,)


def _scan(layer: nn.Module, states: list[dict[str, Tensor]], data: Any, saving: Saving, is_pure: bool) -> Any:
    # What every layer shares with the traced one is left in place.
    own = state_of(layer)
    columns = {name: [state[name] for state in states] for name in own}
    columns = {name: column for name, column in columns.items() if any(x is not own[name] for x in column)}
    stacks = {name: torch.stack(lifted(column)) for name, column in columns.items()}
    loops.split_on_device("scan_layers: each layer", stacks)
    before = {name: handle_of(stack) for name, stack in stacks.items()}

    def run_layer(carry: Any, state: dict[str, Tensor]) -> tuple[Any, None]:
        return call_with(layer, state, _as_arguments(carry), {}), None

    cache, key = (cache_of(layer), training_flags(layer)) if is_pure else (None, None)
    result, _ = loops.scan(run_layer, data, stacks, len(states), saving=saving, cache=cache, key=key)
    for name, column in columns.items():
        if handle_of(stacks[name]) == before[name]:
            continue
        if len(set(map(id, column))) < len(column):
            raise ValueError(f"scan_layers: the layers write to {name}, so all or none of them must share it")
        for tensor, value in zip(column, stacks[name].detach(), strict=True):
            tensor.data.copy_(value)
    return result


def _check_tensors_match(states: Sequence[dict[str, Tensor]]) -> None:
    first = states[0]
    for index, state in enumerate(states):
        if state.keys() != first.keys():
            raise ValueError(
                f"scan_layers: layers 0 and {index} have mismatched keys: only one has "
                f"{sorted(state.keys() ^ first.keys())}"
            )
        for name, tensor in state.items():
            for what, expected, got in (
                ("Shape", list(first[name].shape), list(tensor.shape)),
                ("Dtype", first[name].dtype, tensor.dtype),
            ):
                if got != expected:
                    raise ValueError(
                        f"scan_layers: {what} mismatch in {name}: {expected} in layer 0, but {got} in layer {index}"
                    )


def _check_code_matches(layers: Sequence[nn.Module]) -> None:
    """An attribute that differs may be harmless, as an index for a cache that is not in use."""
    first = dict(layers[0].named_modules())
    for index, layer in enumerate(layers):
        parts = dict(layer.named_modules())
        for name in parts.keys() | first.keys():
            expected, got = (type(each.get(name)) for each in (first, parts))
            # A parametrized module has a class of its own, of the same name.
            if got.__name__ != expected.__name__:
                raise ValueError(
                    f"scan_layers: {name or 'the layer'} is a {expected.__name__} in layer 0, but a "
                    f"{got.__name__} in layer {index}"
                )
    differing = {
        f"{name}.{attribute}".lstrip(".")
        for layer in layers[1:]
        for name, part in layer.named_modules()
        for attribute, value in vars(part).items()
        if _differs(value, vars(first[name]).get(attribute))
    }
    if differing:
        warnings.warn(
            f"scan_layers: the layers differ in {', '.join(sorted(differing))}, and all will use the first one's. "
            "Make it a buffer if it matters.",
            stacklevel=1,
        )


def _differs(value: Any, first: Any) -> bool:
    if isinstance(value, Tensor):
        return value is not first
    return isinstance(value, int | float | str | None) and (isinstance(first, Tensor) or value != first)
