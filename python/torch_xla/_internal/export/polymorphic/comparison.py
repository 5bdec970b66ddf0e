"""Whether an operator's general form agrees with the special one that its lowering takes at some sizes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_xla._internal.export.polymorphic import operations
from torch_xla._internal.interop import mlir

# Lowerings leave these out, or merge them, where a size is 1.
_REARRANGING = ("stablehlo.reshape", "stablehlo.broadcast_in_dim", "stablehlo.transpose")
_NAMING_AXES = ("stablehlo.dot_general", "stablehlo.reduce")


def do_the_same_arithmetic(first: str, second: str) -> bool:
    return _outline(first) == _outline(second)


def _outline(module: str) -> list[object]:
    return [
        (
            operation.name,
            "" if operation.name in _NAMING_AXES else operation.attributes,
            [(math.prod(map(int, each.dims)), each.dtype) for each in operation.results],
        )
        for operation in operations.parse(module).walk()
        if operation.name not in _REARRANGING
    ]


def give_the_same_results(
    modules: Sequence[tuple[str, Sequence[Tensor]]],
    operands: Sequence[mlir.Type],
    results: Sequence[mlir.Type],
) -> bool:
    """Runs two modules, each of which comes with its constants, on the same random operands."""
    generator = torch.Generator().manual_seed(0)
    arguments = [_random(shape, dtype, generator) for shape, dtype in operands]
    try:
        pending = [
            mlir.import_module(text).call([each.to("xla") for each in (*arguments, *constants)], results)
            for text, constants in modules
        ]
        first, second = ([each.cpu() for each in listed] for listed in pending)
    except (RuntimeError, ValueError):  # The general form is not valid at these sizes.
        return False
    return all(map(_are_close, first, second))


def _random(shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return (torch.rand(shape, generator=generator, device="cpu") + 0.5).to(dtype)
    return torch.randint(3, shape, generator=generator, device="cpu").to(dtype)


def _are_close(x: Tensor, y: Tensor) -> bool:
    if not (x.is_floating_point() or x.is_complex()):
        return torch.equal(x, y)
    tolerance = max(1e-5, 2 * torch.finfo(x.dtype).eps)
    return torch.allclose(x.to(torch.cdouble), y.to(torch.cdouble), tolerance, tolerance, equal_nan=True)
