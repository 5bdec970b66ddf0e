"""From an exported program to a function, with its weights and how to call it."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from torch_xla._internal.export import fixed, nesting
from torch_xla._internal.export.bundle import (
    InputLocation,
    StableHLOFunc,
    StableHLOFunctionMeta,
    StableHLOModelBundle,
)
from torch_xla._internal.export.polymorphic import constraints
from torch_xla._internal.export.polymorphic.symbolic import NotPolymorphicError
from torch_xla._internal.export.recording import Recorded


def convert(
    program: ExportedProgram,
    inputs: Sequence[Any],
    with_weights: bool,
    kept_namespaces: Collection[str],
    fixes_sizes: bool,
) -> StableHLOModelBundle:
    """`inputs` are the model's own, flattened. The operators of the kept namespaces become custom calls."""
    state = {**program.state_dict, **program.constants}
    values, locations, constants = _arguments(program, state, inputs)
    record = _record_for_all_sizes if constraints.is_dynamic(program) and not fixes_sizes else fixed.record
    recorded = record(program, values, kept_namespaces)
    locations += (InputLocation.constant(len(constants) + i) for i in range(len(recorded.constants)))
    in_spec, out_spec = program.call_spec
    meta = StableHLOFunctionMeta(
        name="forward",
        input_signature=recorded.parameters,
        output_signature=recorded.results,
        input_locations=locations,
        input_pytree_spec=nesting.describe(in_spec),
        output_pytree_spec=nesting.describe(out_spec),
        fixed_inputs=[(i, value) for i, value in enumerate(inputs) if not isinstance(value, Tensor)],
        fixed_outputs=recorded.fixed_outputs,
        dynamic_shapes=recorded.dynamic_shapes,
    )
    weights = {each.name: _own_copy(state[each.name]) for each in locations if each.name and with_weights}
    functions = [StableHLOFunc(meta, recorded.text, recorded.template)]
    return StableHLOModelBundle(weights, constants + recorded.constants, functions)


def _record_for_all_sizes(
    program: ExportedProgram, values: Sequence[Any], kept_namespaces: Collection[str]
) -> Recorded:
    # It imports Dynamo and SymPy, which would slow the start of a process that only loads an export.
    from torch_xla._internal.export.polymorphic import function

    try:
        return function.record(program, values, kept_namespaces)
    except NotPolymorphicError as error:
        reason = str(error)
    recorded = fixed.record(program, values, kept_namespaces)
    warnings.warn(
        f"this model is exported for its example's sizes only, since it cannot have dynamic dimensions: {reason}. "
        "To choose the sizes, give override_tracing_arguments",
        stacklevel=4,
    )
    return recorded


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


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
