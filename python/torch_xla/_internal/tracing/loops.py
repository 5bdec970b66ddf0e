"""Loops over nested data, of a known length or with a condition."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.tracing.body import Roles, Saving
from torch_xla._internal.tracing.cache import TraceCache
from torch_xla._internal.tracing.structure import Structure, is_on_device
from torch_xla._internal.tracing.trace import current_trace, forked_generator, lifted
from torch_xla._internal.tracing.traced import CarryMismatchError, Traced, WithGradient


def saving_for(partition_fn: Callable[..., Any] | None) -> Saving:
    """By name, since importing PyTorch's partitioners takes seconds.

    Partitioners that were written for torch_xla are told what to offload by the keyword `names_to_offload`.
    """
    if partition_fn is not None and not callable(partition_fn):
        raise TypeError(f"partition_fn must be one of PyTorch's partitioners, but got {partition_fn!r}")
    while isinstance(partition_fn, functools.partial):
        if partition_fn.keywords.get("names_to_offload"):
            return Saving.CARRY_ON_HOST
        partition_fn = partition_fn.func
    by_name = {"default_partition": Saving.ALL, "offloading_partition": Saving.CARRY_ON_HOST}
    return (
        Saving.ALL
        if partition_fn is None
        else by_name.get(getattr(partition_fn, "__name__", ""), Saving.CARRY)
    )


def common_length(name: str, data: Any) -> int:
    """The size of the first dimension of the tensors in `data`."""
    structure, tensors = split_on_device(name, data)
    if others := [constant for constant in structure.constants if constant is not None]:
        raise ValueError(f"{name} must hold only tensors, but holds a {type(others[0]).__name__}")
    if not tensors or not all(x.dim() for x in tensors) or len({len(x) for x in tensors}) != 1:
        raise ValueError(
            f"{name} must hold tensors with the same first dimension, but their shapes are "
            f"{[list(x.shape) for x in tensors]}"
        )
    return len(tensors[0])


def scan(
    function: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    length: int,
    *,
    saving: Saving = Saving.ALL,
    cache: TraceCache | None = None,
    key: Hashable = None,
) -> tuple[Any, Any]:
    carry, carried = split_on_device("what a loop carries", init)
    slices, sliced = Structure.split(xs)
    tensors = [*carried, *sliced]

    def step(proxies: list[Tensor]) -> tuple[list[Tensor], Any]:
        result = function(carry.fill(proxies), slices.fill(proxies[len(carried) :]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(f"scan: fn must return (carry, y), but returned {Structure.split(result)[0]}")
        return _next_carry(carry, result[0]), result[1]

    def trace() -> Traced:
        return Traced(step, tensors, Roles(len(carried), len(sliced)), saving)

    traced = trace() if cache is None else cache.get((key, carry.key, slices.key, saving), tensors, trace)
    last, ys = traced(tensors, length)
    return carry.fill(last), ys


def while_loop(
    condition: Callable[..., Any], body: Callable[..., Any], init: Sequence[Any]
) -> tuple[Any, ...]:
    carry, carried = split_on_device("what a loop carries", tuple(init))
    if not carried:
        raise ValueError("while_loop: there must be a tensor to carry")
    tensors = [torch.zeros((), dtype=torch.int64, device=carried[0].device), *carried]

    def count_and_step(proxies: list[Tensor]) -> tuple[list[Tensor], None]:
        iterations, *values = proxies
        return [iterations + 1, *_next_carry(carry, as_tuple(body(*carry.fill(values))))], None

    def test(proxies: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        for tensor, proxy in zip(step.state, proxies[len(tensors) :], strict=True):
            current_trace().bind(tensor, proxy)
        return [], _as_condition(condition(*carry.fill(proxies[1:])), step.device)

    step = Traced(count_and_step, tensors, Roles(len(tensors)))
    with torch.no_grad():
        check = Traced(test, [*tensors, *step.state])
    if check.writes:
        raise ConditionWritesError("while_loop: the condition must not write to a tensor")

    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        count = step.roles.carried
        condition_rest = [*lifted(check.closures), *check.body.constants]
        body_rest = [*operands[count:], *step.body.constants]
        return _XLAC.while_loop(
            check.body.function, step.body.function, operands[:count], condition_rest, body_rest
        )

    operands = step.operands(tensors)
    results = run(operands) if step.gradient is None else _with_gradient(step, run, operands)
    last: tuple[Any, ...] = carry.fill(step.finish(operands, results)[0][1:])
    return last


class ConditionWritesError(RuntimeError):
    """A program's loop has no place for such a write."""


def _with_gradient(
    step: Traced, run: Callable[[Sequence[Tensor]], list[Tensor]], operands: list[Tensor]
) -> Sequence[Tensor]:
    """Stacks need a size. So the backward pass reads how many iterations there were, and runs them again as a scan."""
    gradient, device = step.gradient, step.device
    assert gradient is not None

    def forward(operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        state = _XLAC.default_generator(device.index).get_state()
        results = run(operands)
        return results, [state, *(x.detach().clone() for x in (results[0], *operands))]

    def backward(saved: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor | None]:
        state, iterations, *operands = saved
        with forked_generator(device, state):
            _, residuals = gradient.forward(operands, int(iterations))
        return gradient.backward(residuals, grads, int(iterations))

    results: Sequence[Tensor] = WithGradient.apply(forward, backward, gradient.differentiable, *operands)
    return results


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _as_condition(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, bool):
        return torch.full((), value, device=device)
    if not is_on_device(value) or value.numel() != 1 or value.dtype != torch.bool:
        got = (
            f"{value.dtype} {list(value.shape)} on {value.device}"
            if isinstance(value, Tensor)
            else repr(value)
        )
        raise ValueError(f"while_loop: the condition must return one bool on {device}, but returned {got}")
    return value.reshape(())


def split_on_device(name: str, data: Any) -> tuple[Structure, list[Tensor]]:
    structure, tensors = Structure.split(data)
    for constant in structure.constants:
        if isinstance(constant, Tensor):
            raise ValueError(
                f"{name} must be on the xla device, but has a {type(constant).__name__} on {constant.device}"
            )
    return structure, tensors


def _next_carry(expected: Structure, carry: Any) -> list[Tensor]:
    tensors = expected.tensors_of(carry)
    if tensors is None:
        raise CarryMismatchError(
            "a loop's body must return its carry in the form that it got it, and only tensors may change, but "
            f"it turned {expected} into {Structure.split(carry)[0]}"
        )
    return tensors
