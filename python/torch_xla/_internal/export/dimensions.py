"""The sizes that an export with dynamic dimensions takes, and the check of a call's."""

import dataclasses
from collections.abc import Sequence

from torch_xla._internal.export import formulas
from torch_xla._internal.export.formulas import Formula


@dataclasses.dataclass
class Dimension:
    """An axis of one of `main`'s arguments has the size `scale * dimension + rest`.

    `rest` names only the dimensions before this one. A `max` of None is no limit.
    """

    name: str
    min: int
    max: int | None
    argument: int
    axis: int
    scale: int
    rest: Formula

    def solved(self, size: Formula) -> Formula:
        return formulas.apply("//", formulas.apply("-", size, self.rest), self.scale)

    def allows(self, size: int) -> bool:
        return self.min <= size and (self.max is None or size <= self.max)

    @property
    def spelled_range(self) -> str:
        return f"at least {self.min}" if self.max is None else f"from {self.min} to {self.max}"


@dataclasses.dataclass
class DynamicShapes:
    """How a function depends on its dynamic dimensions.

    Attributes:
        input_shapes: An entry for each argument of `main`.
        output_shapes: An entry for each result.
        conditions: What the dimensions must satisfy besides their ranges, each with who asks for it.
        number_outputs: The outputs that are numbers which follow from the sizes, each after its flattened position.
        template_numbers: What goes into the holes of the function's template.
    """

    dimensions: list[Dimension]
    input_shapes: list[tuple[Formula, ...]]
    output_shapes: list[tuple[Formula, ...]]
    conditions: list[tuple[Formula, str]]
    number_outputs: list[tuple[int, Formula]]
    template_numbers: list[Formula]

    def bind(self, shapes: Sequence[Sequence[int]], labels: Sequence[str]) -> dict[str, int]:
        """Returns each dimension's size, from arguments whose ranks are right. Messages call those by the labels."""
        sizes: dict[str, int] = {}
        for each in self.dimensions:
            given = shapes[each.argument][each.axis]
            sizes[each.name] = formulas.evaluate(each.solved(given), sizes)
            if not each.allows(sizes[each.name]):
                wanted = self.input_shapes[each.argument][each.axis]
                raise ValueError(
                    f"dimension {each.axis} of {labels[each.argument]} has the size {given}, which is out of "
                    f"range: it was exported as {formulas.spelled(wanted)}, with {each.name} {each.spelled_range}"
                )
        for label, shape, exported in zip(labels, shapes, self.input_shapes, strict=True):
            for axis, (given, wanted) in enumerate(zip(shape, exported, strict=True)):
                if given != (expected := formulas.evaluate(wanted, sizes)):
                    raise ValueError(
                        f"dimension {axis} of {label} was exported as {formulas.spelled(wanted)}, and so must be "
                        f"{expected} where {_spelled(wanted, sizes)}, but has the size {given}"
                    )
        for condition, source in self.conditions:
            if not formulas.holds(condition, sizes):
                raise ValueError(
                    f"{source} needs sizes with {formulas.spelled(condition)}, but {_spelled(condition, sizes)}"
                )
        return sizes


def _spelled(formula: Formula, sizes: dict[str, int]) -> str:
    return " and ".join(f"{name} = {sizes[name]}" for name in sorted(formulas.names_in(formula)))
