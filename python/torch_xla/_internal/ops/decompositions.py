"""How an operator without a lowering is expressed through others: mostly by PyTorch's own table."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._prims_common.wrappers import _maybe_resize_out
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_xla import _XLAC
from torch_xla._internal.ops import linear_algebra, own_decompositions

aten = torch.ops.aten

# Returns NotImplemented to leave the call to the CPU.
Decomposition = Callable[..., Any]

# Left to the CPU although PyTorch has a decomposition.
_EXCLUDED = {
    # Reached only for bytes, which the decompositions round differently.
    "upsample_bicubic2d",
    "upsample_bilinear2d",
    # These only lead back to the operator itself.
    "igamma",
    "igammac",
    "special_bessel_j0",
    "special_bessel_j1",
    "special_spherical_bessel_j0",
}


@functools.cache
def find(qualified_name: str, overload: str) -> Decomposition | None:
    namespace, name = qualified_name.split("::")
    if namespace != "aten" or name.removesuffix("_") in _EXCLUDED:
        return None
    op = getattr(getattr(aten, name), overload or "default")
    if op in own_decompositions.TABLE and op._schema.is_mutable:
        return own_decompositions.TABLE[op]
    if not op._schema.is_mutable:
        function = (
            own_decompositions.TABLE.get(op) or linear_algebra.TABLE.get(op) or decomposition_table.get(op)
        )
        return function and _with_new_results(op, function)
    if (functional := _functional_form(op)) is None:
        return decomposition_table.get(op)
    if functional.name() in _XLAC.lowered_overloads() and op.name() not in _XLAC.lowered_overloads():
        return _writing_results(op, functional)
    function = find(functional._schema.name, functional._schema.overload_name)
    return _writing_results(op, function) if function else decomposition_table.get(op)


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]


def _functional_form(op: OpOverload) -> OpOverload | None:
    """The overload that takes the same inputs, and returns what this one writes."""
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    forms = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next(
        (form for form in forms if not form._schema.is_mutable and _inputs(form) == _inputs(op)), None
    )


def _with_new_results(op: OpOverload, function: Decomposition) -> Decomposition:
    """Decompositions are written for tracing, and may return an input or a view where a kernel would not."""
    keeps_order = torch.Tag.pointwise in op.tags or op in linear_algebra.TABLE

    def decompose(*args: Any, **kwargs: Any) -> Any:
        taken = {_storage(x) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}

        def make_new(result: torch.Tensor) -> torch.Tensor:
            is_laid_out = (
                is_non_overlapping_and_dense_or_false(result) if keeps_order else result.is_contiguous()
            )
            is_whole = result.untyped_storage().nbytes() == result.nbytes
            if _storage(result) in taken or result.is_conj() or not (is_laid_out and is_whole):
                result = result.clone(
                    memory_format=torch.preserve_format if keeps_order else torch.contiguous_format
                )
            taken.add(_storage(result))
            return result

        return tree_map_only(torch.Tensor, make_new, function(*args, **kwargs))

    return decompose


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _writing_results(op: OpOverload, compute: Decomposition) -> Decomposition:
    """Makes an in-place or out= form from the functional one."""
    out_names = [argument.name for argument in op._schema.arguments if argument.is_out]
    may_cast = torch.Tag.pointwise in op.tags

    def decompose(*args: Any, **kwargs: Any) -> Any:
        destinations = [kwargs.pop(name) for name in out_names] or [args[0]]
        results = compute(*args, **kwargs)
        if results is NotImplemented:
            return NotImplemented
        for destination, result in zip(tree_leaves(destinations), tree_leaves(results), strict=True):
            if destination.device != result.device:
                raise RuntimeError(
                    f"{op}: expected out on {result.device}, but it is on {destination.device}"
                )
            if result.dtype != destination.dtype and not (
                may_cast and torch.can_cast(result.dtype, destination.dtype)
            ):
                raise RuntimeError(
                    f"{op}: result type {result.dtype} can't be cast to the output's {destination.dtype}"
                )
            if out_names:
                _maybe_resize_out(destination, result.shape)
            elif destination.shape != result.shape:
                raise RuntimeError(
                    f"{op}: output with shape {destination.shape} doesn't match the shape {result.shape}"
                )
            destination.copy_(result)
        return destinations[0] if len(destinations) == 1 else destinations

    return decompose
