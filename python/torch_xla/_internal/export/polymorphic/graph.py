"""Walks a functional graph, and writes its template."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from torch_xla._internal.export import formulas, recording
from torch_xla._internal.export.polymorphic.lowering import Lowering, number_of, type_of
from torch_xla._internal.export.polymorphic.operations import Block, Operation
from torch_xla._internal.export.polymorphic.symbolic import SYMBOLIC, NotPolymorphicError, Number, Symbols
from torch_xla._internal.export.polymorphic.writer import Array, ArrayType

_PREDICATE = ArrayType((), torch.bool)
_MARKS = ("xla.mark_composite.default", "xla.mark_tensor.default")


class GraphWriter:
    """The graph's nodes have their results as fake tensors and symbolic numbers, which give all the shapes."""

    def __init__(self, lowering: Lowering, symbols: Symbols) -> None:
        self._lowering, self._symbols, self._writer = lowering, symbols, lowering.writer

    def write(self, module: GraphModule, arguments: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                try:
                    values[node] = self._call(node, *map_arg((node.args, node.kwargs), values.__getitem__))
                except NotPolymorphicError as error:
                    raise NotPolymorphicError(f"{node.target}: {error}") from error.__cause__
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        expected = node.meta.get("val")
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target is torch.ops.higher_order.with_effects:
            raise NotPolymorphicError(f"{args[1]} has a side effect")
        if node.target is torch.ops.aten._assert_scalar.default and isinstance(args[0], Number):
            self._lowering.samples.assume(args[0].formula, "the exported program")
        if recording.is_assertion(node.target):
            return None
        if isinstance(expected, (*SYMBOLIC, int, float)):
            return number_of(expected, self._symbols)
        types = [type_of(x, self._symbols) if isinstance(x, Tensor) else None for x in tree_leaves(expected)]
        if node.target is torch.ops.higher_order.cond:
            return self._choose(types, *args)
        self._check(node)
        if isinstance(expected, Tensor):
            return self._lowering.lower(node.target, (args, kwargs), types)[0]
        unused = {*range(len(types))} - {user.args[1] for user in node.users}
        if all(each is None or position in unused for position, each in enumerate(types)):
            return [None] * len(types)
        return self._lowering.lower(node.target, (args, kwargs), types, unused)

    def _check(self, node: Node) -> None:
        """Refuses what a trace of the operator alone would get wrong."""
        if str(node.target) in _MARKS:
            raise NotPolymorphicError("a composite cannot have dynamic shapes")
        if "as_strided" in str(node.target) and not self._is_row_major(node.all_input_nodes[0].meta["val"]):
            raise NotPolymorphicError("its operand is not contiguous")

    def _is_row_major(self, fake: Tensor) -> bool:
        def at_example(numbers: Sequence[Any]) -> list[int]:
            return [
                formulas.evaluate(self._symbols.of(each), self._lowering.samples.example) for each in numbers
            ]

        like = torch.empty_strided(at_example(fake.shape), at_example(fake.stride()), device="meta")
        return like.is_contiguous() and at_example([fake.storage_offset()]) == [0]

    def _choose(
        self, types: Any, condition: Any, if_true: GraphModule, if_false: GraphModule, operands: Sequence[Any]
    ) -> Any:
        if isinstance(condition, Number):
            attributes = f"value = dense<{self._writer.hole(condition.formula, 'i1')}> : tensor<i1>"
            predicate = self._writer.emit("stablehlo.constant", [], _PREDICATE, attributes)
        elif isinstance(condition, Array):
            predicate = self._writer.emit(
                "stablehlo.reshape", [condition], ArrayType((), condition.type.dtype)
            )
            predicate = self._writer.emit("stablehlo.convert", [predicate], _PREDICATE)
        else:
            return self.write(if_true if condition else if_false, operands)
        outer, regions = self._writer.operations, []
        for branch in if_true, if_false:
            self._writer.operations = []
            returned = [each.value for each in self.write(branch, operands)]
            regions.append(Block([], self._writer.operations, returned))
        self._writer.operations = outer
        results = [self._writer.array(each) for each in types]
        outer.append(
            Operation("stablehlo.if", [predicate.value], [each.value for each in results], "", regions)
        )
        return results
