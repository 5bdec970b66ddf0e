"""The sizes at which operators are traced, and the conditions that tell which sizes an export serves."""

import dataclasses
import itertools
import random
from collections.abc import Iterator

from torch_xla._internal.export import formulas
from torch_xla._internal.export.dimensions import Dimension
from torch_xla._internal.export.formulas import Formula
from torch_xla._internal.export.polymorphic.constraints import SMALLEST_TRACED, Constraints

Sizes = dict[str, int]

_SCATTERED = 24  # Enough to meet each remainder of a small stride.
_SPREAD = 1000  # Of those, above a range's start.
_FAR = 10007  # How far above its start a range is taken to end.
_SEARCH = 256  # How many neighbours of a size are tried for one that meets the guards.
_FEWEST_VALUES = 12


@dataclasses.dataclass
class Sample:
    """One that is not served only helps to tell formulas apart."""

    sizes: Sizes
    is_served: bool

    @property
    def is_degenerate(self) -> bool:
        return min(self.sizes.values()) < SMALLEST_TRACED


class Samples:
    def __init__(self, constraints: Constraints) -> None:
        self.example = constraints.example
        self.conditions: dict[Formula, str] = {}
        self._dimensions = constraints.dimensions
        self._random = random.Random(0)
        self._in_range = [self._anywhere(within_range=True) for _ in range(4 * _SCATTERED)]
        self.all: list[Sample] = []
        for guard in dict.fromkeys(constraints.guards):
            self.assume(guard, "the exported program")
        served = [self.example, *self._edges(), *self._scattered()]
        self.all += (Sample(dict(each), True) for each in dict.fromkeys(tuple(x.items()) for x in served))
        if any(len({sizes[name] for sizes in served}) < _FEWEST_VALUES for name in self.example):
            self.all += (Sample(self._anywhere(within_range=False), False) for _ in range(_SCATTERED))

    @property
    def served(self) -> list[Sample]:
        return [sample for sample in self.all if sample.is_served]

    def assume(self, guard: Formula, source: str) -> None:
        """Adds one of PyTorch's guards. Where it only says that sizes are not 0 or 1, it lets those through."""
        if not formulas.names_in(guard) or _is_tautology(guard):
            return
        if all(formulas.holds(guard, sizes) for sizes in self._in_range):
            lifted = {name: ("max", name, SMALLEST_TRACED) for name in self.example}
            if not all(formulas.holds(guard, sizes) for sizes in self._with_ones(self.example)):
                guard = formulas.substitute(guard, lifted)
        self.conditions.setdefault(guard, source)
        self.require(guard, source)

    def require(self, condition: Formula, source: str) -> None:
        """For what PyTorch has shown of all sizes but the smallest. It is kept only if a sample breaks it."""
        for sample in self.served:
            if not formulas.holds(condition, sample.sizes):
                sample.is_served = False
                self.conditions.setdefault(condition, source)

    def _allows(self, sizes: Sizes) -> bool:
        return all(each.allows(sizes[each.name]) for each in self._dimensions) and all(
            formulas.holds(condition, sizes) for condition in self.conditions
        )

    def _near(self, sizes: Sizes, name: str, wanted: int) -> Sizes:
        """Moves one dimension as near to that size as the guards allow."""
        for distance, sign in itertools.product(range(_SEARCH), (1, -1)):
            if self._allows(moved := sizes | {name: wanted + sign * distance}):
                return moved
        return sizes

    def _with_ones(self, sizes: Sizes) -> Iterator[Sizes]:
        for names in (*itertools.combinations_with_replacement(sizes, 2), sizes):
            yield sizes | dict.fromkeys(names, 1)

    def _edges(self) -> Iterator[Sizes]:
        """Each range's ends, beside small sizes of the other dimensions, so that an operator is cheap to run."""
        small = self.example
        for each, size in zip(self._dimensions, itertools.cycle((3, 5, 7))):
            small = self._near(small, each.name, max(each.min, size))
        yield from filter(self._allows, self._with_ones(small))
        for each in self._dimensions:
            for size in (*range(each.min, each.min + 5), _end(each, _FAR) - 1, _end(each, _FAR)):
                yield self._near(small, each.name, size)

    def _scattered(self) -> Iterator[Sizes]:
        sizes = self.example
        for _ in range(_SCATTERED):
            for name, wanted in self._anywhere(within_range=True).items():
                sizes = self._near(sizes, name, wanted)
            yield sizes

    def _anywhere(self, within_range: bool) -> Sizes:
        """Small sizes are as likely as large ones."""
        sizes = {}
        for each in self._dimensions:
            end = _end(each, _SPREAD) if within_range else each.min + 4 * _FEWEST_VALUES
            start = min(max(each.min, SMALLEST_TRACED), end)
            sizes[each.name] = self._random.randint(start, min(end, start + (8 << self._random.randrange(8))))
        return sizes


def _end(dimension: Dimension, reach: int) -> int:
    return dimension.min + reach if dimension.max is None else min(dimension.max, dimension.min + reach)


def _is_tautology(guard: Formula) -> bool:
    return isinstance(guard, tuple) and guard[0] == "==" and guard[1] == guard[2]
