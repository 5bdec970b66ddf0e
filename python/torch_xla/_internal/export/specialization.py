"""An exported function at the sizes of one call. XLA compiles only fixed shapes, and a plugin refines no others."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_xla._internal.export import formulas, template
from torch_xla._internal.export.bundle import StableHLOFunc, VariableSignature
from torch_xla._internal.export.formulas import Formula
from torch_xla._internal.interop import mlir

_fill = functools.lru_cache(64)(template.fill)


@dataclasses.dataclass
class Specialized:
    """`other_outputs` are those that are not tensors, each after its flattened position, in order."""

    text: str
    result_types: list[mlir.Type]
    other_outputs: list[tuple[int, Any]]


def for_arguments(function: StableHLOFunc, arguments: Sequence[Tensor]) -> Specialized:
    """Raises a `ValueError` unless they suit the function."""
    meta, dynamic = function.meta, function.meta.dynamic_shapes
    labels = [location.name or f"input {location.position}" for location in meta.input_locations]
    shapes = dynamic.input_shapes if dynamic else [each.shape for each in meta.input_signature]
    for argument, label, signature, shape in zip(
        arguments, labels, meta.input_signature, shapes, strict=True
    ):
        _check_fixed_parts(VariableSignature.of(argument), label, signature.dtype, shape)
    if dynamic is None:
        return Specialized(function.text, [each.type for each in meta.output_signature], meta.fixed_outputs)
    assert function.template is not None
    sizes = dynamic.bind([argument.shape for argument in arguments], labels)
    numbers = [(position, formulas.evaluate(each, sizes)) for position, each in dynamic.number_outputs]
    return Specialized(
        _fill(function.template, tuple(formulas.evaluate(each, sizes) for each in dynamic.template_numbers)),
        [
            ([formulas.evaluate(size, sizes) for size in shape], signature.type[1])
            for shape, signature in zip(dynamic.output_shapes, meta.output_signature, strict=True)
        ],
        sorted([*meta.fixed_outputs, *numbers], key=lambda pair: pair[0]),
    )


def _check_fixed_parts(given: VariableSignature, label: str, dtype: str, shape: Sequence[Formula]) -> None:
    fits = len(given.shape) == len(shape) and all(
        size == wanted for size, wanted in zip(given.shape, shape, strict=True) if isinstance(wanted, int)
    )
    if given.dtype != dtype or not fits:
        raise ValueError(
            f"{label} was exported as {dtype} [{', '.join(map(formulas.spelled, shape))}], "
            f"but is {given.dtype} {given.shape}"
        )
