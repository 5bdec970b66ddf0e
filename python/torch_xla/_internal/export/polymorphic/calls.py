"""One call of an operator on dynamic shapes, and its trace at given sizes."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import TreeSpec, tree_leaves, tree_unflatten

from torch_xla import _XLAC
from torch_xla._internal.export import formulas, recording
from torch_xla._internal.export.formulas import Formula
from torch_xla._internal.export.polymorphic.samples import Sizes
from torch_xla._internal.export.polymorphic.symbolic import NotPolymorphicError, Number
from torch_xla._internal.export.polymorphic.writer import ArrayType
from torch_xla._internal.interop import custom_calls, mlir
from torch_xla._internal.tracing.trace import tracing

# Strings and symbols are passed over. The groups are a value's name, a constant with its type, a size, and an integer.
_TOKEN = re.compile(
    r'"(?:[^"\\]|\\.)*"|@\w+|(%\w+)|(?<=dense<)(-?\d\w*)(?=> : tensor<([a-z]\w+)>)'
    r"|(?:(?<=tensor<)|(?<=\dx))(\d+)(?=x)|(?<![\w.])(-?\d+)(?![\w.])"
)
_OF_UNKNOWN_ORIGIN = re.compile(r'"func\.call"(\(%\w+\)) \{callee = @unknown\}')


@dataclasses.dataclass
class Trace:
    """A module, also as the text between its numbers, and those with their types if they are constants."""

    text: str
    constants: list[Tensor]
    generator_state: Tensor
    form: tuple[str, ...] = ()
    numbers: list[tuple[str, str | None]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        names: dict[str, str] = {}

        def take(match: re.Match[str]) -> str:
            if match[1]:
                return names.setdefault(match[1], f"%{len(names)}")
            if match.lastindex is None:
                return match[0]
            self.numbers.append((match[2] or match[0], match[3]))
            return "\0"

        self.form = tuple(_TOKEN.sub(take, self.text).split("\0"))


@dataclasses.dataclass
class Call:
    """Among the leaves of `(args, kwargs)`, types stand for tensors. The results that nothing uses are None."""

    operator: Callable[..., Any]
    leaves: list[Any]
    nesting: TreeSpec
    results: Sequence[ArrayType | None]
    is_custom_call: bool

    @property
    def operand_types(self) -> list[ArrayType]:
        return [leaf for leaf in self.leaves if isinstance(leaf, ArrayType)]

    @property
    def result_types(self) -> list[ArrayType]:
        return [each for each in self.results if each is not None]

    @functools.cached_property
    def groups(self) -> list[Sequence[Formula]]:
        numbers = [leaf.formula for leaf in self.leaves if isinstance(leaf, Number)]
        return [*(each.shape for each in (*self.operand_types, *self.result_types)), numbers]

    @functools.cached_property
    def variables(self) -> list[Formula]:
        return list(dict.fromkeys(each for group in self.groups for each in group if formulas.names_in(each)))

    def arguments(
        self, sizes: dict[str, Any], make: Callable[[Sequence[int], torch.dtype], Tensor]
    ) -> list[Any]:
        def concrete(leaf: Any) -> Any:
            if isinstance(leaf, ArrayType):
                return make(*leaf.at(sizes))
            return formulas.evaluate(leaf.formula, sizes) if isinstance(leaf, Number) else leaf

        return list(map(concrete, self.leaves))

    def trace(self, sizes: Sizes, generator_state: Tensor) -> Trace:
        device = torch.device("xla", _XLAC.current_device())
        generator = _XLAC.default_generator(device.index)
        # Attention's other forms come and go with the sizes.
        with tracing(device), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            generator.set_state(generator_state)
            start = _XLAC.tape_position()
            leaves = self.arguments(sizes, recording.placeholder)
            outputs = tree_leaves(self._run(leaves))
            results = [each for each, used in zip(outputs, self.results, strict=True) if used is not None]
            found, expected = (
                mlir.spelled(types)
                for types in (mlir.types_of(results), (each.at(sizes) for each in self.result_types))
            )
            if found != expected:
                raise NotPolymorphicError(f"it gives {found} where the program expects {expected}")
            parameters = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            function, others = _XLAC.capture(parameters, results, start, _XLAC.tape_position())
            state = generator.get_state()
        text = _OF_UNKNOWN_ORIGIN.sub(r'"stablehlo.convert"\1', _XLAC.export_function(function))
        return Trace(text, [other.cpu() for other in others], state)

    def _run(self, leaves: Sequence[Any]) -> Any:
        is_pointwise = torch.Tag.pointwise in getattr(self.operator, "tags", ())
        copy = _of_unknown_origin if is_pointwise else torch.clone
        own = [copy(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = recording.on_device(tree_unflatten(own, self.nesting))
        if self.is_custom_call:
            return custom_calls.record_operator(self.operator, args, kwargs)  # type: ignore[arg-type]
        return self.operator(*args, **kwargs)


def _of_unknown_origin(x: Tensor) -> Tensor:
    """The builder keeps XLA from rewriting pairs of operators, such as `log(exp(x))`, and here it sees only the second.

    So the operand comes from a call, of which it assumes the worst. That is taken out of the text again.
    """
    return _XLAC.record_foreign("func.call", [x], mlir.types_of([x]), "callee = @unknown")[0]
