"""Records calls to routines that the program's compiler or runtime knows by name."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torch_xla import _XLAC
from torch_xla._internal.interop import mlir


def record(
    target: str,
    operands: Sequence[Tensor],
    results: Sequence[mlir.Type],
    has_side_effect: bool = False,
    backend_config: str = "",
    api_version: int = 0,
    frontend_attributes: Mapping[str, str] | None = None,
) -> list[Tensor]:
    attributes = [
        f"call_target_name = {mlir.attribute(target)}",
        f"has_side_effect = {mlir.attribute(bool(has_side_effect))}",
        f"backend_config = {mlir.attribute(backend_config)}",
        f"api_version = {int(api_version)} : i32",
    ]
    if frontend_attributes:
        attributes.append(f"mhlo.frontend_attributes = {mlir.attribute(frontend_attributes)}")
    has_effect = bool(has_side_effect) and not _XLAC.is_tracing()
    return _XLAC.record_foreign(
        "stablehlo.custom_call", operands, results, ", ".join(attributes), has_effect=has_effect
    )


def kernel_results(
    caller: str, operands: Sequence[Tensor], shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]
) -> list[mlir.Type]:
    """Checks the arguments of torch_xla's calls of a payload."""
    if not operands or not all(isinstance(x, Tensor) and x.device.type == "xla" for x in operands):
        raise RuntimeError(f"{caller}: expected one or more operands, all of them xla tensors")
    if not shapes or len(shapes) != len(dtypes) or not all(isinstance(shape, Sequence) for shape in shapes):
        raise ValueError(
            f"{caller}: expected a shape and a dtype for each result, but got {shapes} and {dtypes}"
        )
    return [(tuple(shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def record_kernel(
    target: str, operands: Sequence[Tensor], results: Sequence[mlir.Type], attributes: Mapping[str, str]
) -> list[Tensor]:
    """A kernel reads and writes its arrays in row-major order. `attributes` are in MLIR's syntax."""
    every = {
        "call_target_name": mlir.attribute(target),
        "operand_layouts": mlir.row_major(mlir.types_of(operands)),
        "result_layouts": mlir.row_major(results),
        **attributes,
    }
    text = ", ".join(f"{name} = {value}" for name, value in every.items())
    return _XLAC.record_foreign("stablehlo.custom_call", operands, results, text)


def record_operator(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Its tensors become the operands, and its other arguments a JSON object in `backend_config`."""
    if operator._schema.is_mutable:
        raise NotImplementedError(f"{operator} writes to its arguments, which a custom call cannot")
    names = [argument.name for argument in operator._schema.arguments]
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    given = defaults | dict(zip(names, args, strict=False)) | dict(kwargs)
    operands = [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]
    others = {
        name: value for name, value in given.items() if not any(map(torch.is_tensor, tree_leaves(value)))
    }
    with torch._subclasses.FakeTensorMode():
        like = torch.utils._pytree.tree_map_only(
            Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="cpu"), (args, kwargs)
        )
        expected, nesting = tree_flatten(operator(*like[0], **like[1]))
    if not all(map(torch.is_tensor, expected)):
        raise NotImplementedError(
            f"{operator} returns something other than tensors, which a custom call cannot"
        )
    config = json.dumps(others, default=str) if others else ""
    return tree_unflatten(record(str(operator), operands, mlir.types_of(expected), False, config, 1), nesting)
