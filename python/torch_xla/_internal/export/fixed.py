"""Runs an exported program on placeholders of fixed shapes, and keeps what it records."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.export import ExportedProgram

from torch_xla import _XLAC
from torch_xla._internal.export import recording
from torch_xla._internal.export.bundle import VariableSignature
from torch_xla._internal.interop import composites, custom_calls, mlir
from torch_xla._internal.tracing.trace import tracing


class _OnDevice(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, kept_namespaces: Collection[str]) -> None:
        super().__init__(module)
        self._kept_namespaces = kept_namespaces

    def run_node(self, node: torch.fx.Node) -> Any:
        if isinstance(node.target, OpOverload) and node.target.namespace in self._kept_namespaces:
            return custom_calls.record_operator(node.target, *self.fetch_args_kwargs_from_env(node))
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if recording.is_assertion(target):
            return None
        return super().call_function(target, *recording.on_device((args, kwargs)))


def record(
    program: ExportedProgram, values: Sequence[Any], kept_namespaces: Collection[str]
) -> recording.Recorded:
    """`values` are examples of the graph's arguments."""
    device = torch.device("xla", _XLAC.current_device())
    with tracing(device), torch.no_grad():
        start = _XLAC.tape_position()
        placeholders = [
            recording.placeholder(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in values
        ]
        outputs = _run(
            program, [x.clone() if isinstance(x, Tensor) else x for x in placeholders], kept_namespaces
        )
        results = [output for output in outputs if isinstance(output, Tensor)]
        parameters = [each for each in placeholders if isinstance(each, Tensor)]
        recording.check_results(results)
        function, others = _XLAC.capture(parameters, results, start, _XLAC.tape_position())
    return recording.Recorded(
        text=mlir.in_usual_syntax(_XLAC.export_function(function)),
        parameters=[VariableSignature.of(tensor) for tensor in (*parameters, *others)],
        results=[VariableSignature.of(result) for result in results],
        fixed_outputs=[(i, value) for i, value in enumerate(outputs) if not isinstance(value, Tensor)],
        constants=[other.cpu() for other in others],
    )


def _run(program: ExportedProgram, arguments: Sequence[Any], kept_namespaces: Collection[str]) -> list[Any]:
    try:
        outputs = _OnDevice(program.graph_module, kept_namespaces).run(*arguments, enable_io_processing=False)
    except _XLAC.PlaceholderError as error:
        raise RuntimeError(f"this model cannot be exported as StableHLO: {error}") from None
    finally:
        composites.forget_marks()
    return recording.user_outputs(program, outputs)
