"""Turns a template into StableHLO with dynamic shapes, whose `main` computes the holes from its arguments' sizes."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from torch_xla._internal.export import formulas, template
from torch_xla._internal.export.dimensions import DynamicShapes
from torch_xla._internal.export.formulas import Formula
from torch_xla._internal.export.polymorphic import operations
from torch_xla._internal.export.polymorphic.operations import Block, Operation, Value
from torch_xla._internal.export.polymorphic.size_arithmetic import SizeArithmetic
from torch_xla._internal.export.polymorphic.symbolic import NotPolymorphicError
from torch_xla._internal.interop import mlir

# These take their result's shape as one more operand.
_GIVEN_A_SHAPE = {
    "stablehlo.reshape": "stablehlo.dynamic_reshape",
    "stablehlo.broadcast_in_dim": "stablehlo.dynamic_broadcast_in_dim",
    "stablehlo.iota": "stablehlo.dynamic_iota",
}
# These may have holes in the attributes that are listed.
_LISTS = {
    "stablehlo.slice": ("start_indices", "limit_indices", "strides"),
    "stablehlo.pad": ("edge_padding_low", "edge_padding_high", "interior_padding"),
    "stablehlo.gather": ("slice_sizes",),
    "stablehlo.dynamic_slice": ("slice_sizes",),
    "stablehlo.reduce_window": (
        "window_dimensions",
        "window_strides",
        "base_dilations",
        "window_dilations",
        "padding",
    ),
}
# These take those lists as operands.
_GIVEN_LISTS = {
    "stablehlo.slice": "stablehlo.real_dynamic_slice",
    "stablehlo.pad": "stablehlo.dynamic_pad",
    "stablehlo.gather": "stablehlo.dynamic_gather",
}
_CONSTANT = re.compile(rf"value = dense<{template.HOLE.pattern}> : tensor<[a-z]\w+>")
_ENTRY = re.compile(rf"{template.HOLE.pattern}|-?\d+")


def check(block: Block) -> None:
    """Raises unless `convert` can take the block."""
    for operation in block.walk():
        if template.has_holes(_take_lists(operation)[1]) and not _CONSTANT.fullmatch(operation.attributes):
            raise NotPolymorphicError(f"it needs a {operation.name} that depends on the sizes")
        if operation.name == "stablehlo.composite":
            raise NotPolymorphicError("a composite cannot have dynamic shapes")


def convert(main: Block, shapes: DynamicShapes) -> str:
    conversion = _Conversion(main, shapes)
    body = conversion.block(main)
    body.operations[:0] = conversion.sizes.operations
    # JAX refines the shapes of a module that says this.
    text = operations.print_module(body, conversion.functions, "jax.uses_shape_polymorphism = true")
    return mlir.in_usual_syntax(text)


def _take_lists(operation: Operation) -> tuple[list[str], str]:
    """Returns the entries of the attributes that may have holes, and the other attributes."""
    lists, attributes = [], operation.attributes
    for name in _LISTS.get(operation.name, ()):
        match = re.search(
            rf"(?:, )?\b{name} = (?:array<i64:?([^>]*)>|dense<([^>]*)> : tensor<\w+>)", attributes
        )
        assert match is not None
        lists.append(match[1] or match[2] or "")
        attributes = attributes.replace(match[0], "").removeprefix(", ")
    return lists, attributes


def _dynamic(values: Sequence[Value]) -> list[Value]:
    return [Value(each.name, template.HOLE.sub("?", each.type)) for each in values]


def _custom_call(target: str, operands: list[Value], results: list[Value], attributes: str) -> Operation:
    return Operation(
        "stablehlo.custom_call", operands, results, f'call_target_name = "{target}", {attributes}'
    )


class _Conversion:
    def __init__(self, main: Block, shapes: DynamicShapes) -> None:
        self.sizes = SizeArithmetic(_dynamic(main.parameters), shapes.dimensions)
        self.functions: dict[str, Block] = {}
        self._numbers = shapes.template_numbers
        self._names = itertools.count()
        self._assert_sizes(shapes)

    def block(self, block: Block) -> Block:
        converted = [each for operation in block.operations for each in self._operations(operation)]
        return Block(_dynamic(block.parameters), converted, _dynamic(block.returned))

    def _entries(self, text: str) -> list[Formula]:
        return [self._numbers[int(each[1])] if each[1] else int(each[0]) for each in _ENTRY.finditer(text)]

    def _shape(self, value: Value) -> Value:
        return self.sizes.vector(self._entries(" ".join(value.dims)))

    def _fresh(self, dims: Sequence[object], dtype: str) -> Value:
        return Value(f"%step{next(self._names)}", operations.tensor_type(dims, dtype))

    def _operations(self, fixed: Operation) -> Iterator[Operation]:
        operands, results = _dynamic(fixed.operands), _dynamic(fixed.results)
        plain = Operation(
            fixed.name, operands, results, fixed.attributes, list(map(self.block, fixed.regions))
        )
        if constant := _CONSTANT.fullmatch(fixed.attributes):
            yield Operation(
                "stablehlo.convert", [self.sizes.scalar(self._numbers[int(constant[1])])], results
            )
        elif template.has_holes(fixed.attributes):
            yield from self._with_lists_as_operands(plain)
        else:
            yield plain if results == fixed.results else self._with_shapes_as_operands(plain, fixed.results)

    def _with_shapes_as_operands(self, operation: Operation, with_holes: Sequence[Value]) -> Operation:
        """Most operations need none, since their operands' shapes decide their results'."""
        name, operands, results, attributes = (
            operation.name,
            operation.operands,
            operation.results,
            operation.attributes,
        )
        if name in _GIVEN_A_SHAPE:
            return Operation(
                _GIVEN_A_SHAPE[name], [*operands, self._shape(with_holes[0])], results, attributes
            )
        if name == "stablehlo.rng_bit_generator":
            shape = self._shape(with_holes[1])
            return _custom_call(
                "stablehlo.dynamic_rng_bit_generator", [*operands, shape], results, attributes
            )
        if name == "stablehlo.custom_call":
            positions = list(range(len(operands), len(operands) + len(results)))
            attributes += f", indices_of_shape_operands = {mlir.attribute(positions)}"
            return Operation(name, [*operands, *map(self._shape, with_holes)], results, attributes)
        return operation

    def _with_lists_as_operands(self, operation: Operation) -> Iterator[Operation]:
        texts, others = _take_lists(operation)
        lists = list(map(self._entries, texts))
        if operation.name in _GIVEN_LISTS:
            operands = [*operation.operands, *map(self.sizes.vector, lists)]
            yield Operation(_GIVEN_LISTS[operation.name], operands, operation.results, others)
        elif operation.name == "stablehlo.dynamic_slice":
            yield from self._slice_as_gather(operation, lists[0])
        elif any(map(template.has_holes, texts[:-1])) or set(lists[2]) != {1}:
            yield self._dynamic_window(operation, lists)
        else:
            yield from self._padded_before(operation, texts[-1], lists[-1])

    def _slice_as_gather(self, operation: Operation, sizes: Sequence[Formula]) -> Iterator[Operation]:
        """A gather clamps its starts in the same way."""
        x, *starts = operation.operands
        parts = [self._fresh([1], each.dtype) for each in starts]
        yield from (
            Operation("stablehlo.reshape", [each], [part]) for each, part in zip(starts, parts, strict=True)
        )
        joined, axes = self._fresh([len(parts)], parts[0].dtype), list(range(len(parts)))
        yield Operation("stablehlo.concatenate", parts, [joined], "dimension = 0 : i64")
        numbers = f"#stablehlo.gather<offset_dims = {axes}, start_index_map = {axes}, index_vector_dim = 0>"
        operands = [x, joined, self.sizes.vector(sizes)]
        yield Operation(
            "stablehlo.dynamic_gather", operands, operation.results, f"dimension_numbers = {numbers}"
        )

    def _dynamic_window(self, operation: Operation, lists: Sequence[Sequence[Formula]]) -> Operation:
        """StableHLO has this only as a custom call."""
        *vectors, padding = map(self.sizes.vector, lists)
        function = f"combine{len(self.functions)}"
        self.functions[function] = operation.regions[0]
        operands = [*operation.operands, *vectors, self.sizes.in_pairs(padding)]
        attributes = f"called_computations = [@{function}]"
        return _custom_call("stablehlo.dynamic_reduce_window", operands, operation.results, attributes)

    def _padded_before(
        self, operation: Operation, text: str, padding: Sequence[Formula]
    ) -> Iterator[Operation]:
        """A window of which only the padding varies can do without the custom call."""
        count, low, high = len(operation.results), padding[::2], padding[1::2]
        inputs, identities = operation.operands[:count], operation.operands[count:]
        amounts = list(map(self.sizes.vector, (low, high, [0] * len(low))))
        padded = [self._fresh(["?"] * len(low), each.dtype) for each in inputs]
        for x, identity, result in zip(inputs, identities, padded, strict=True):
            yield Operation("stablehlo.dynamic_pad", [x, identity, *amounts], [result])
        attributes = operation.attributes.replace(text, "0")
        yield dataclasses.replace(operation, operands=padded + identities, attributes=attributes)

    def _assert_sizes(self, shapes: DynamicShapes) -> None:
        """What `DynamicShapes.bind` checks, for other runtimes. Refining the shapes evaluates and removes it."""
        checks: list[tuple[Formula, str]] = []
        for each in shapes.dimensions:
            ends: list[Formula] = [("<=", each.min, each.name)] if each.min > 0 else []
            ends += [("<=", each.name, each.max)] if each.max is not None else []
            checks += ((end, f"{each.name} must be {each.spelled_range}") for end in ends)
        for argument, shape in enumerate(shapes.input_shapes):
            for axis, wanted in enumerate(shape):
                if formulas.names_in(wanted) and not self.sizes.is_read_from(wanted, argument, axis):
                    message = f"dimension {axis} of argument {argument} must be {formulas.spelled(wanted)}"
                    checks.append((("==", self.sizes.name_of_size(argument, axis), wanted), message))
        checks += (
            (condition, f"{source} needs sizes with {formulas.spelled(condition)}")
            for condition, source in shapes.conditions
            if not formulas.has_floats(condition)
        )
        for condition, message in checks:
            attributes = f"has_side_effect = true, error_message = {mlir.attribute(message)}"
            self.sizes.operations.append(
                _custom_call("shape_assertion", [self.sizes.scalar(condition)], [], attributes)
            )
