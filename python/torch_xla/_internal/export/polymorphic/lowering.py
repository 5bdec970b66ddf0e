"""Writes one operator into the template: as a view, in its general form, or by its decomposition."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from torch_xla import _XLAC
from torch_xla._internal.export import formulas
from torch_xla._internal.export.polymorphic import constraints, decompositions, operations, views
from torch_xla._internal.export.polymorphic.calls import Call
from torch_xla._internal.export.polymorphic.general_form import GeneralForm, generalize
from torch_xla._internal.export.polymorphic.samples import Samples
from torch_xla._internal.export.polymorphic.symbolic import SYMBOLIC, NotPolymorphicError, Number, Symbols
from torch_xla._internal.export.polymorphic.writer import Array, ArrayType, Writer

# A decomposition's guards may leave out this share of the samples. With more it holds only for special sizes.
_MOST_LEFT_OUT = 0.2


def type_of(fake: Tensor, symbols: Symbols) -> ArrayType:
    return ArrayType(symbols.shape(fake), fake.dtype)


def number_of(value: Any, symbols: Symbols) -> Any:
    formula = symbols.of(value)
    return Number(formula) if isinstance(value, SYMBOLIC) and formulas.names_in(formula) else formula


class Lowering:
    def __init__(self, samples: Samples, kept_namespaces: Collection[str]) -> None:
        self.writer, self.samples = Writer(), samples
        self._kept_namespaces = kept_namespaces
        self._forms: dict[str, GeneralForm | NotPolymorphicError] = {}
        self._generator_state = _XLAC.default_generator(_XLAC.current_device()).get_state()

    def lower(
        self, operator: Any, arguments: Any, results: Sequence[ArrayType | None], unused: Collection[int] = ()
    ) -> Sequence[Array | None]:
        """`arguments` is `(args, kwargs)`, with arrays and numbers. `results` has the types of the flattened ones."""
        require = functools.partial(self.samples.require, source=str(operator))
        for size in {size: None for each in results if each for size in each.shape}:
            require(formulas.apply("<=", 0, size))
        if rule := views.RULES.get(operator):
            return rule(views.Views(self.writer, require), results, *arguments[0], **arguments[1])
        leaves, nesting = tree_flatten(arguments)
        operands = [leaf for leaf in leaves if isinstance(leaf, Array)]
        call = Call(
            operator,
            [leaf.type if isinstance(leaf, Array) else leaf for leaf in leaves],
            nesting,
            [None if position in unused else each for position, each in enumerate(results)],
            isinstance(operator, OpOverload) and operator.namespace in self._kept_namespaces,
        )
        form = self._general_form(call)
        if isinstance(form, NotPolymorphicError):
            return self._decompose(call, operands, form)
        for condition in form.conditions:
            require(condition)
        self._generator_state = form.generator_state
        given = [*(each.value for each in operands), *map(self.writer.constant, form.constants)]
        known = operations.by_name(form.block.parameters, given)
        values = iter(operations.copy_into(self.writer.operations, form.block, known, self.writer.fresh))
        return [Array(next(values), each) if each else None for each in call.results]

    def _general_form(self, call: Call) -> GeneralForm | NotPolymorphicError:
        """A model's layers repeat their calls. A random operator moves the generator on, and so is traced again."""
        identities = [id(leaf) for leaf in call.leaves if callable(leaf)]
        key = repr((call, identities, self._generator_state.tolist()))
        if key not in self._forms:
            count = len(self.writer.numbers)
            try:
                self._forms[key] = generalize(call, self.samples, self.writer, self._generator_state)
            except NotPolymorphicError as error:
                self._forms[key] = error
                self.writer.forget_numbers(count)
        return self._forms[key]

    def _decompose(
        self, call: Call, operands: Sequence[Array], refusal: NotPolymorphicError
    ) -> Sequence[Array | None]:
        """Runs it on fake tensors of a new shape environment, whose guards leave the program's own alone."""
        function = None if call.is_custom_call else decompositions.find(call.operator)
        if function is None:
            raise refusal
        ordinary = [sample.sizes for sample in self.samples.served if not sample.is_degenerate]
        # Equal or small sizes would invite guards that hold only for those.
        hints = max(ordinary, key=lambda each: (len({*each.values()}), min(each.values())))
        environment = ShapeEnv(duck_shape=False)
        sizes = {
            name: environment.create_symintnode(
                environment.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC), hint=size
            )
            for name, size in hints.items()
        }
        symbols = Symbols({size.node.expr: name for name, size in sizes.items()})  # type: ignore[union-attr]
        try:
            with FakeTensorMode(shape_env=environment), enable_python_dispatcher():
                leaves = call.arguments(
                    sizes, lambda shape, dtype: torch.empty(shape, dtype=dtype, device="cpu")
                )
                fakes = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
                args, kwargs = tree_unflatten(leaves, call.nesting)
                with _Steps() as steps:
                    outputs = tree_leaves(function(*args, **kwargs))
            self._assume_guards(environment, symbols, ordinary, str(call.operator))
            arrays = dict(zip(map(id, fakes), operands, strict=True))
            for operator, arguments, results in steps.taken:
                self._lower_step(operator, arguments, results, arrays, symbols)
            return [
                Array(arrays[id(x)].value, each) if each else None
                for x, each in zip(outputs, call.results, strict=True)
            ]
        except (NotPolymorphicError, RuntimeError, TypeError, ValueError, KeyError, AssertionError) as error:
            raise refusal from error

    def _assume_guards(
        self, environment: ShapeEnv, symbols: Symbols, ordinary: Sequence[dict[str, int]], source: str
    ) -> None:
        guards = list(constraints.guards_of(environment, symbols))
        left_out = [sizes for sizes in ordinary if not all(formulas.holds(each, sizes) for each in guards)]
        if (
            environment.replacements
            or self.samples.example in left_out
            or len(left_out) > _MOST_LEFT_OUT * len(ordinary)
        ):
            raise NotPolymorphicError("its decomposition holds only for some sizes")
        for guard in guards:
            self.samples.assume(guard, source)

    def _lower_step(
        self, operator: OpOverload, arguments: Any, outputs: Any, arrays: dict[int, Array], symbols: Symbols
    ) -> None:
        if operator._schema.is_mutable or operator is torch.ops.aten.as_strided.default:
            raise NotPolymorphicError(f"its decomposition calls {operator}")
        given = tree_map(
            lambda x: arrays[id(x)] if isinstance(x, Tensor) else number_of(x, symbols), arguments
        )
        fakes = tree_leaves(outputs)
        types = [type_of(each, symbols) if isinstance(each, Tensor) else None for each in fakes]
        if any(types):
            lowered = self.lower(operator, given, types)
            arrays |= {id(fake): array for fake, array in zip(fakes, lowered, strict=True) if array}


class _Steps(TorchDispatchMode):
    """Notes each operator that runs, with its arguments and results."""

    def __init__(self) -> None:
        super().__init__()
        self.taken: list[tuple[OpOverload, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **kwargs or {})
        self.taken.append((func, (args, kwargs or {}), outputs))
        return outputs
