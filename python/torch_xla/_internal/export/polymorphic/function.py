"""The function of an exported program that has dynamic dimensions."""

import itertools
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from torch_xla._internal.export import formulas, recording
from torch_xla._internal.export.bundle import VariableSignature
from torch_xla._internal.export.dimensions import DynamicShapes
from torch_xla._internal.export.polymorphic import constraints, dynamic_forms, operations
from torch_xla._internal.export.polymorphic.graph import GraphWriter
from torch_xla._internal.export.polymorphic.lowering import Lowering, type_of
from torch_xla._internal.export.polymorphic.samples import Samples
from torch_xla._internal.export.polymorphic.symbolic import NotPolymorphicError, Number, Symbols
from torch_xla._internal.export.polymorphic.writer import Array, ArrayType


def record(
    program: ExportedProgram, values: Sequence[Any], kept_namespaces: Collection[str]
) -> recording.Recorded:
    """`values` are examples of the graph's arguments."""
    known = constraints.read(program, [value for value in values if isinstance(value, Tensor)])
    samples = Samples(known)
    lowering = Lowering(samples, kept_namespaces)
    writer = lowering.writer
    arguments = [
        writer.array(type_of(fake, known.symbols)) if isinstance(value, Tensor) else value
        for value, fake in zip(values, constraints.fake_inputs(program), strict=True)
    ]
    functional = _without_writes(program, known.symbols)
    by_source = dict(zip(_sources(program), arguments, strict=True))
    given = [by_source.get(source) for source in _sources(functional)]
    written = GraphWriter(lowering, known.symbols).write(functional.graph_module, given)
    outputs = recording.user_outputs(functional, written)
    results = [each for each in outputs if isinstance(each, Array)]
    recording.check_results(results)
    parameters = [each for each in arguments if isinstance(each, Array)]
    parameters += (each for _, each in writer.constants)
    main = operations.Block(
        [each.value for each in parameters], writer.operations, [each.value for each in results]
    )
    shapes = DynamicShapes(
        known.dimensions,
        input_shapes=[each.type.shape for each in parameters],
        output_shapes=[each.type.shape for each in results],
        conditions=list(samples.conditions.items()),
        number_outputs=[(i, each.formula) for i, each in enumerate(outputs) if isinstance(each, Number)],
        template_numbers=writer.numbers,
    )
    return recording.Recorded(
        text=dynamic_forms.convert(main, shapes),
        parameters=[_signature(each.type, known.example) for each in parameters],
        results=[_signature(each.type, known.example) for each in results],
        fixed_outputs=[(i, each) for i, each in enumerate(outputs) if not isinstance(each, Array | Number)],
        constants=[tensor for tensor, _ in writer.constants],
        dynamic_shapes=shapes,
        template=operations.print_module(main),
    )


def _without_writes(program: ExportedProgram, symbols: Symbols) -> ExportedProgram:
    """Then each operator can be traced alone. It decomposes only those that may alias their operands."""

    def shapes() -> list[Any]:
        return [symbols.shape(x) for x in constraints.fake_inputs(program) if isinstance(x, Tensor)]

    before = shapes()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch copies one of its own deprecated classes.
        functional: ExportedProgram = program.run_decompositions({})
    if shapes() != before:
        raise NotPolymorphicError("PyTorch fixed a dimension's size while it removed the program's writes")
    return functional


def _sources(program: ExportedProgram) -> list[object]:
    """Of the graph's arguments, in terms that both forms of a program share."""
    positions = itertools.count()
    return [
        next(positions) if spec.kind == InputKind.USER_INPUT else spec.target
        for spec in program.graph_signature.input_specs
    ]


def _signature(type: ArrayType, example: dict[str, int]) -> VariableSignature:
    dynamic = [axis for axis, size in enumerate(type.shape) if formulas.names_in(size)]
    return VariableSignature(type.at(example)[0], str(type.dtype).removeprefix("torch."), dynamic)
