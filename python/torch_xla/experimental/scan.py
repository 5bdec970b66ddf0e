"""A loop along the first dimension, whose body is in the program once."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from torch_xla._internal.tracing import loops
from torch_xla._internal.tracing.cache import cache_of
from torch_xla._internal.tracing.structure import Structure
from torch_xla._internal.tracing.traced import Traced

_Carry = TypeVar("_Carry")
_T = TypeVar("_T")


@_disable_dynamo
def scan(
    fn: Callable[[_Carry, Any], tuple[_Carry, Any]],
    init: _Carry,
    xs: Any,
    partition_fn: Callable[..., Any] | None = None,
    is_fn_pure: bool = False,
) -> tuple[_Carry, Any]:
    """Runs `carry, y = fn(carry, xs[i])` for each `i`, and returns the last carry and the `y`s stacked.

    `fn` is traced, so it cannot read its tensors' values. The tensors that it closes over get their gradients, and
    it may write to them.

    Args:
        fn: Must return a carry of the same form, shapes and dtypes.
        init: The first carry: a tensor, or lists, tuples and dicts of them. `fn` gets a copy.
        xs: Likewise nested. All its tensors have the same first dimension.
        partition_fn: With `None` or PyTorch's `default_partition`, each iteration keeps what its backward pass needs.
            With any other, such as `min_cut_rematerialization_partition`, it keeps its carry and runs again.
            `offloading.offloading_partition` keeps that on the host, as does a `functools.partial` that has
            `names_to_offload`. The function is never called.
        is_fn_pure: Promise that `fn` records the same operators, with the same Python numbers, whenever the shapes
            are the same. It is then traced once and not at each call.
    """
    if not callable(fn):
        raise ValueError(f"scan: fn must be callable, but got {fn!r}")
    return loops.scan(
        fn,
        init,
        xs,
        loops.common_length("scan: xs", xs),
        saving=loops.saving_for(partition_fn),
        cache=cache_of(fn) if is_fn_pure else None,
    )


@_disable_dynamo
def value_and_grad_partitioned(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: Callable[..., Any] | None = None,
    is_fn_pure: bool = True,
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Splits one iteration of `scan(fn, init, xs)` into its two passes, which autograd does not see.

    They are `forward(carry, x) -> (carry, (y, saved))` and
    `backward(grad_carry, (grad_y, saved)) -> (grad_carry, grad_x)`. An input without a gradient gets `None`. The
    arguments are those of `scan`.
    """
    loops.common_length("value_and_grad_partitioned: xs", xs)
    saving = loops.saving_for(partition_fn)
    structure, given = Structure.split((init, tree_map_only(Tensor, lambda x: x.new_empty(x.shape[1:]), xs)))
    examples = [x.detach().requires_grad_(x.is_floating_point() or x.is_complex()) for x in given]

    def trace() -> Traced:
        return Traced(lambda proxies: ([], fn(*structure.fill(proxies))), examples, None, saving)

    with torch.enable_grad():
        traced = cache_of(fn).get((structure.key, saving), examples, trace) if is_fn_pure else trace()
    if (gradient := traced.gradient) is None:
        raise ValueError("value_and_grad_partitioned: no result of fn has a gradient")

    @torch.no_grad()
    def forward(carry: Any, x: Any) -> tuple[Any, tuple[Any, tuple[Tensor, ...]]]:
        if (tensors := structure.tensors_of((carry, x))) is None:
            raise ValueError(f"forward: expected (carry, x) in the form {structure}")
        operands = traced.operands(tensors)
        results, saved = gradient.forward(operands, None)
        carry, y = traced.finish(operands, results)[1]
        return carry, (y, tuple(saved))

    @torch.no_grad()
    def backward(grad_carry: Any, grad_y_and_saved: tuple[Any, Sequence[Tensor]]) -> Any:
        grad_y, saved = grad_y_and_saved
        if traced.writes or (grads := traced.outputs.tensors_of((grad_carry, grad_y))) is None:
            raise ValueError(
                f"backward: expected gradients in the form {traced.outputs}, of a fn without writes"
            )
        return structure.fill(gradient.backward(saved, grads, None))

    return forward, backward


def tree_flatten_none(pytree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Returns the leaves that are not `None`, and a function that nests as many others in the same way."""
    leaves, spec = tree_flatten(pytree)
    is_none = [leaf is None for leaf in leaves]

    def unflatten(others: Sequence[Any]) -> Any:
        remaining = iter(others)
        return tree_unflatten([None if absent else next(remaining) for absent in is_none], spec)

    return [leaf for leaf in leaves if leaf is not None], unflatten


def split(seq: Sequence[_T], *part_lengths: int) -> list[Sequence[_T]]:
    """Cuts parts of these lengths from the front. What is left is the last part."""
    return [
        seq[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(part_lengths), None])
    ]
