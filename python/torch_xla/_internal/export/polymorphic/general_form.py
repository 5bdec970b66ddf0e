"""One template for an operator, from its traces at many sizes.

The traces of the commonest form differ only in numbers, and each of those gets a formula. Every other trace is a
special case of the lowering's, and must give the same results as the template does at its sizes.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_xla._internal.export import formulas, template
from torch_xla._internal.export.formulas import Formula
from torch_xla._internal.export.polymorphic import comparison, dynamic_forms, operations
from torch_xla._internal.export.polymorphic.calls import Call, Trace
from torch_xla._internal.export.polymorphic.constraints import SMALLEST_TRACED
from torch_xla._internal.export.polymorphic.fitting import Fitter
from torch_xla._internal.export.polymorphic.samples import Sample, Samples
from torch_xla._internal.export.polymorphic.symbolic import NotPolymorphicError
from torch_xla._internal.export.polymorphic.writer import Writer
from torch_xla._internal.interop import mlir

_MOST_ELEMENTS_RUN = 1 << 23
_MOST_ELEMENTS = 2**31 - 1  # Beyond it, lowerings count with other integers.
_REFUSALS = (RuntimeError, ValueError, IndexError, ZeroDivisionError, NotPolymorphicError)


@dataclasses.dataclass
class GeneralForm:
    """Its parameters are the operands and then the constants. `conditions` leave out sizes at which it is wrong."""

    block: operations.Block
    constants: list[Tensor]
    generator_state: Tensor
    conditions: list[Formula]


@dataclasses.dataclass
class _Case:
    sample: Sample
    values: tuple[float, ...]  # Of the call's variables.
    elements: int
    trace: Trace

    @property
    def is_degenerate(self) -> bool:
        return self.sample.is_degenerate or any(value in (0, 1) for value in self.values)


def generalize(call: Call, samples: Samples, writer: Writer, generator_state: Tensor) -> GeneralForm:
    return _Generalization(call, samples, writer).run(generator_state)


class _Generalization:
    def __init__(self, call: Call, samples: Samples, writer: Writer) -> None:
        self._call, self._samples, self._writer = call, samples, writer
        self._conditions: list[Formula] = []

    def run(self, generator_state: Tensor) -> GeneralForm:
        cases = self._trace(generator_state)
        ordinary = [case for case in cases if not case.is_degenerate] or cases
        [(form, _)] = collections.Counter(case.trace.form for case in ordinary).most_common(1)
        alike = [case for case in ordinary if case.trace.form == form]
        first = alike[0].trace
        if not all(_are_equal(case.trace.constants, first.constants) for case in alike):
            raise NotPolymorphicError("it makes a table for the sizes")
        text = self._with_holes(alike)
        block = operations.parse(text)
        dynamic_forms.check(block)
        self._verify(text, first.constants, [case for case in cases if case.sample.is_served])
        return GeneralForm(block, first.constants, first.generator_state, self._conditions)

    def _trace(self, generator_state: Tensor) -> list[_Case]:
        cases: list[_Case] = []
        seen = set()
        # Of the samples that look the same to this operator, one that is served and ordinary stands for all.
        for sample in sorted(self._samples.all, key=lambda each: (not each.is_served, each.is_degenerate)):
            values: tuple[float, ...] = ()
            try:
                values = tuple(formulas.evaluate(each, sample.sizes) for each in self._call.variables)
                if values not in seen:
                    seen.add(values)
                    types = (*self._call.operand_types, *self._call.result_types)
                    elements = sum(math.prod(each.at(sample.sizes)[0]) for each in types)
                    cases.append(
                        _Case(sample, values, elements, self._call.trace(sample.sizes, generator_state))
                    )
            except _REFUSALS as error:
                if sample.is_served:
                    self._leave_out(sample, values, str(error))
        return cases

    def _with_holes(self, cases: Sequence[_Case]) -> str:
        fitter = Fitter(self._call.groups, [case.sample.sizes for case in cases])
        holes: dict[tuple[tuple[str, str | None], ...], str] = {}
        pieces = [cases[0].trace.form[0]]
        columns = zip(*(case.trace.numbers for case in cases), strict=True)
        for column, following in zip(columns, cases[0].trace.form[1:], strict=True):
            if column not in holes:
                literals, dtype = [literal for literal, _ in column], column[0][1]
                if len(set(literals)) == 1:
                    holes[column] = literals[0]
                elif (formula := fitter.fit(literals, dtype)) is not None:
                    holes[column] = self._writer.hole(formula, dtype)
                else:
                    raise NotPolymorphicError(
                        "its lowering has a number that is no simple formula of the sizes"
                    )
            pieces += holes[column], following
        return "".join(pieces)

    def _verify(self, text: str, constants: Sequence[Tensor], cases: Sequence[_Case]) -> None:
        """The smallest case of each special form stands for the others."""
        confirmed = set()
        for case in sorted(cases, key=lambda each: each.elements):
            kind = case.trace.form, tuple(min(value, SMALLEST_TRACED) for value in case.values)
            if kind in confirmed:
                continue
            try:
                filled = self._filled(text, case)
            except (ZeroDivisionError, ValueError) as error:
                self._leave_out(case.sample, case.values, str(error))
                continue
            own = Trace(filled, [], case.trace.generator_state)
            is_same = (own.form, own.numbers) == (case.trace.form, case.trace.numbers)
            if is_same and _are_equal(constants, case.trace.constants):
                continue
            if not self._agrees(filled, constants, case):
                self._leave_out(case.sample, case.values, "its lowering takes other steps for other sizes")
            elif own.form != case.trace.form:
                confirmed.add(kind)

    def _filled(self, text: str, case: _Case) -> str:
        used = {int(match[1]) for match in template.HOLE.finditer(text)}
        numbers = [
            formulas.evaluate(each, case.sample.sizes) if position in used else 0
            for position, each in enumerate(self._writer.numbers)
        ]
        return template.fill(text, numbers)

    def _agrees(self, filled: str, constants: Sequence[Tensor], case: _Case) -> bool:
        operands = [each.at(case.sample.sizes) for each in self._call.operand_types]
        results = [each.at(case.sample.sizes) for each in self._call.result_types]
        if all(0 in shape for shape, _ in results) or case.elements > _MOST_ELEMENTS:
            return True
        is_large = case.elements > _MOST_ELEMENTS_RUN
        if (case.is_degenerate or is_large) and comparison.do_the_same_arithmetic(filled, case.trace.text):
            return True
        if is_large:
            # The builder has shortcuts for 0, 1 and powers of two. No other special form is taken on trust.
            return any(value == 0 or math.frexp(value)[0] == 0.5 for value in case.values)
        modules = [(filled, constants), (case.trace.text, case.trace.constants)]
        return comparison.give_the_same_results(modules, operands, results)

    def _leave_out(self, sample: Sample, values: Sequence[float], reason: str) -> None:
        """An export may do without an operator's sizes of 0 and 1, and without no others."""
        small = {
            each: value for each, value in zip(self._call.variables, values, strict=False) if value in (0, 1)
        }
        names = set().union(*map(formulas.names_in, self._call.variables))
        small = small or {
            name: sample.sizes[name] for name in sorted(names) if sample.sizes[name] < SMALLEST_TRACED
        }
        if not small or sample.sizes == self._samples.example:
            raise NotPolymorphicError(reason)
        self._conditions.append(formulas.fold("or", [("!=", each, value) for each, value in small.items()]))


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return mlir.types_of(first) == mlir.types_of(second) and all(
        torch.allclose(x, y, rtol=0, atol=0, equal_nan=True) for x, y in zip(first, second, strict=True)
    )
