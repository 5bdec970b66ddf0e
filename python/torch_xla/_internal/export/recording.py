"""What recording a program for fixed shapes and for dynamic ones have in common."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils._pytree import tree_map_only

from torch_xla import _XLAC
from torch_xla._internal.export.bundle import VariableSignature
from torch_xla._internal.export.dimensions import DynamicShapes


@dataclasses.dataclass
class Recorded:
    """A module whose `main` takes the graph's tensors, and then the constants that its operators made."""

    text: str
    parameters: list[VariableSignature]
    results: list[VariableSignature]
    fixed_outputs: list[tuple[int, Any]]
    constants: list[Tensor]
    dynamic_shapes: DynamicShapes | None = None
    template: str | None = None


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    made = torch.empty(shape, dtype=dtype, device="xla")
    _XLAC.make_placeholder(made)
    return made


def on_device(arguments: Any) -> Any:
    """The graph names the device on which it was exported."""
    return tree_map_only(torch.device, lambda _: torch.device("xla"), arguments)


def is_assertion(target: Any) -> bool:
    return "_assert" in str(target)


def user_outputs(program: ExportedProgram, outputs: Sequence[Any]) -> list[Any]:
    kinds = (spec.kind for spec in program.graph_signature.output_specs)
    return [output for output, kind in zip(outputs, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]


def check_results(results: Sequence[object]) -> None:
    if not results:
        raise ValueError("a model that returns no tensor cannot be exported")
