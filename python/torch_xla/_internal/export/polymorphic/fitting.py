"""Finds the formula of a number from its values in several traces."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np

from torch_xla._internal.export import formulas, template
from torch_xla._internal.export.formulas import Formula, apply
from torch_xla._internal.export.polymorphic.samples import Sizes

_LARGEST_DENOMINATOR = 64
_MOST_TERMS = 3
_MOST_COMBINATIONS = 400  # For each number of terms.
_EXACT_IN_FLOAT32 = 2**22


class Fitter:
    """`groups` are an operator's shapes, and its other numbers. A formula's terms are products within a group."""

    def __init__(self, groups: Iterable[Sequence[Formula]], samples: Sequence[Sizes]) -> None:
        self._samples = samples
        varying = [[each for each in group if formulas.names_in(each)] for group in groups]
        self._given = list(dict.fromkeys(each for group in varying for each in group))
        whole = [each for each in self._given if all(isinstance(x, int) for x in self._values(each))]
        products = [
            formulas.product(factors)
            for group in varying
            for count in range(2, len(group) + 1)
            for factors in itertools.combinations([each for each in group if each in whole], count)
        ]
        products += map(formulas.product, itertools.combinations_with_replacement(whole, 2))
        self._terms: dict[tuple[int, ...], Formula] = {}
        for term in (*whole, *products):
            self._terms.setdefault(self._values(term), term)

    def fit(self, literals: Sequence[str], dtype: str | None) -> Formula | None:
        """Returns a formula that gives just these literals, of a constant of that type or of a size."""
        for formula in self._candidates(literals, dtype):
            try:
                if [template.literal(value, dtype) for value in self._values(formula)] == list(literals):
                    return formula
            except ZeroDivisionError:
                continue
        return None

    def _values(self, formula: Formula) -> tuple[int, ...]:
        return tuple(formulas.evaluate(formula, sizes) for sizes in self._samples)

    def _candidates(self, literals: Sequence[str], dtype: str | None) -> Iterator[Formula]:
        yield from self._given
        if dtype not in template.FLOATS:
            yield from self._near({i: int(each, 0) for i, each in enumerate(literals)})
            return
        yield from (apply("/", 1, each) for each in self._given)
        values = [np.frombuffer(bytes.fromhex(each[2:]), template.FLOATS[dtype]).item() for each in literals]
        yield from self._near(_whole(values))
        yield from (
            apply("/", 1, each) for each in self._near(_whole([1 / x if x else math.inf for x in values]))
        )

    def _near(self, values: dict[int, int]) -> Iterator[Formula]:
        """The values are by the positions of their samples. Those of 0 may have been clamped."""
        positive = {i: value for i, value in values.items() if value > 0}
        for count in range(1, _MOST_TERMS + 1):
            yield from self._sums(values, count)
            if len(positive) < len(values):
                yield from (apply("max", each, 0) for each in self._sums(positive, count))
        # The padding that a last window needs may have one positive value, which alone says nothing.
        for size, term in self._terms.items():
            for each in self._sums({i: value + size[i] for i, value in positive.items()}, 1):
                yield apply("max", apply("-", each, term), 0)

    def _sums(self, values: dict[int, int], count: int) -> Iterator[Formula]:
        """Weighted sums of that many terms and a constant."""
        if not values:
            return
        wanted = np.array(list(values.values()), float)
        for chosen in itertools.islice(itertools.combinations(self._terms, count), _MOST_COMBINATIONS):
            matrix = np.array([[*(term[i] for term in chosen), 1] for i in values], float)
            weights = 1 / np.abs(matrix).max(1)
            solution = np.linalg.lstsq(matrix * weights[:, None], wanted * weights, rcond=None)[0]
            if np.allclose(matrix @ solution, wanted, rtol=1e-9, atol=1e-3):
                yield _weighted_sum([*(self._terms[term] for term in chosen), 1], solution)


def _whole(values: Sequence[float]) -> dict[int, int]:
    """Leaves out those that float32 may have rounded to another integer."""
    return {i: round(value) for i, value in enumerate(values) if abs(value) < _EXACT_IN_FLOAT32}


def _weighted_sum(terms: Sequence[Formula], factors: Iterable[float]) -> Formula:
    fractions = [Fraction(each).limit_denominator(_LARGEST_DENOMINATOR) for each in factors]
    common = math.lcm(*(each.denominator for each in fractions))
    parts = (
        apply("*", int(each * common), term) for each, term in zip(fractions, terms, strict=True) if each
    )
    return apply("//", formulas.fold("+", [0, *parts]), common)
