"""Runs an exported program on placeholders, and keeps what it records."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_map_only

from torch_xla import _XLAC
from torch_xla._internal.export import nesting
from torch_xla._internal.export.bundle import (
    InputLocation,
    StableHLOFunc,
    StableHLOFunctionMeta,
    StableHLOModelBundle,
    VariableSignature,
)
from torch_xla._internal.interop import composites, custom_calls, mlir
from torch_xla._internal.tracing.trace import tracing


class _OnDevice(torch.fx.Interpreter):
    """The graph names the device on which it was exported."""

    def __init__(self, module: torch.fx.GraphModule, kept_namespaces: Collection[str]) -> None:
        super().__init__(module)
        self._kept_namespaces = kept_namespaces

    def run_node(self, node: torch.fx.Node) -> Any:
        if isinstance(node.target, OpOverload) and node.target.namespace in self._kept_namespaces:
            return custom_calls.record_operator(node.target, *self.fetch_args_kwargs_from_env(node))
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if "_assert" in str(target):
            return None
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("xla"), (args, kwargs))
        return super().call_function(target, args, kwargs)


def convert(
    program: ExportedProgram, inputs: Sequence[Any], with_weights: bool, kept_namespaces: Collection[str]
) -> StableHLOModelBundle:
    """`inputs` are the model's own, flattened. The operators of the kept namespaces become custom calls."""
    state = {**program.state_dict, **program.constants}
    values, locations, constants = _arguments(program, state, inputs)
    device = torch.device("xla", _XLAC.current_device())
    with tracing(device), torch.no_grad():
        start = _XLAC.tape_position()
        placeholders = [_placeholder(value) if isinstance(value, Tensor) else value for value in values]
        outputs = _run(
            program, [x.clone() if isinstance(x, Tensor) else x for x in placeholders], kept_namespaces
        )
        results = [output for output in outputs if isinstance(output, Tensor)]
        parameters = [each for each in placeholders if isinstance(each, Tensor)]
        if not results:
            raise ValueError("a model that returns no tensor cannot be exported")
        function, others = _XLAC.capture(parameters, results, start, _XLAC.tape_position())
    locations += (InputLocation.constant(len(constants) + i) for i in range(len(others)))
    constants += (other.cpu() for other in others)
    in_spec, out_spec = program.call_spec
    meta = StableHLOFunctionMeta(
        name="forward",
        input_signature=[VariableSignature.of(tensor) for tensor in (*parameters, *others)],
        output_signature=[VariableSignature.of(result) for result in results],
        input_locations=locations,
        input_pytree_spec=nesting.describe(in_spec),
        output_pytree_spec=nesting.describe(out_spec),
        fixed_inputs=[(i, value) for i, value in enumerate(inputs) if not isinstance(value, Tensor)],
        fixed_outputs=[(i, value) for i, value in enumerate(outputs) if not isinstance(value, Tensor)],
    )
    weights = {each.name: _own_copy(state[each.name]) for each in locations if each.name and with_weights}
    text = mlir.in_usual_syntax(_XLAC.export_function(function))
    return StableHLOModelBundle(weights, constants, [StableHLOFunc(meta, text)])


def _arguments(
    program: ExportedProgram, state: Mapping[str, Any], inputs: Sequence[Any]
) -> tuple[list[Any], list[InputLocation], list[Tensor]]:
    """Returns the graph's arguments, where those that are tensors come from, and the constants among them."""
    values: list[Any] = []
    locations: list[InputLocation] = []
    constants: list[Tensor] = []
    numbered = enumerate(inputs)
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            position, value = next(numbered)
            location = InputLocation.input_arg(position)
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER) and spec.target:
            value, location = state[spec.target], InputLocation.parameter(spec.target)
        elif spec.kind == InputKind.CONSTANT_TENSOR and spec.target:
            value, location = state[spec.target], InputLocation.constant(len(constants))
            constants.append(_own_copy(value))
        else:
            raise NotImplementedError(f"an input of the kind {spec.kind.name} cannot be exported")
        values.append(value)
        locations += [location] if isinstance(value, Tensor) else []
    return values, locations, constants


def _run(program: ExportedProgram, arguments: Sequence[Any], kept_namespaces: Collection[str]) -> list[Any]:
    try:
        outputs = _OnDevice(program.graph_module, kept_namespaces).run(*arguments, enable_io_processing=False)
    except _XLAC.PlaceholderError as error:
        raise RuntimeError(f"this model cannot be exported as StableHLO: {error}") from None
    finally:
        composites.forget_marks()
    kinds = (spec.kind for spec in program.graph_signature.output_specs)
    return [output for output, kind in zip(outputs, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]


def _placeholder(like: Tensor) -> Tensor:
    made = torch.empty(like.shape, dtype=like.dtype, device="xla")
    _XLAC.make_placeholder(made)
    return made


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
