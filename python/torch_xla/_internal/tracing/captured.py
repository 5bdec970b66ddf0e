"""Runs a step's code until two runs in a row have done the same, and from then on only its program."""

import dataclasses
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.base.milestones import Milestone
from torch_xla._internal.steps.host_state import HostState
from torch_xla._internal.tracing.cache import current_modes
from torch_xla._internal.tracing.structure import Structure

# Beyond so many kinds of arguments, a step is recorded as usual, and so can be padded.
_MOST_SIGNATURES = 8
_RUNS_BEFORE_WARNING = 8

InStep = Callable[[Callable[[], Any]], Any]


@dataclasses.dataclass
class _Run:
    step: _XLAC.CapturedStep
    host: HostState
    arguments: list[Tensor]  # The copies that the code was given.
    written: list[int]  # The positions of those that it wrote to.
    results: Structure
    is_confirmed: bool = False


@dataclasses.dataclass
class _Attempts:
    may_copy: bool  # Copies of arguments that share memory would not see each other's writes.
    latest: _Run | None = None
    since_replay: int = 0
    obstacle: str = ""


class Captured:
    def __init__(self, function: Callable[..., Any], name: str, in_step: InStep) -> None:
        Milestone.FIRST_CAPTURE.reach()
        self._function, self._name, self._in_step = function, name, in_step
        self._attempts: dict[Hashable, _Attempts] = {}

    def reset(self) -> None:
        self._attempts.clear()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        structure, tensors = Structure.split((args, kwargs))
        attempts = self._attempts_for(structure, tensors)
        if attempts is None:
            return self._in_step(lambda: _detached(self._function(*args, **kwargs)))
        if (run := attempts.latest) and run.is_confirmed:
            if (results := self._replay(run, tensors, attempts)) is not None:
                _XLAC.count("CapturedStep")
                attempts.since_replay = 0
                return run.results.fill(results)
            attempts.latest = None
        _XLAC.count("UncapturedStep")
        if attempts.may_copy:
            copies = [tensor.clone() for tensor in tensors]
            returned = self._in_step(lambda: self._run(structure, tensors, copies, attempts))
        else:
            values = _XLAC._get_tensors_handle(tensors)
            returned = self._in_step(lambda: _detached(self._function(*args, **kwargs)))
            attempts.may_copy = values == _XLAC._get_tensors_handle(tensors)
            attempts.obstacle = "it writes to an argument, and some share their memory"
        attempts.since_replay += 1
        if attempts.since_replay == _RUNS_BEFORE_WARNING:
            warnings.warn(
                f"{self._name} is not captured, and runs its code at each call, because {attempts.obstacle}",
                stacklevel=3,
            )
        return returned

    def _attempts_for(self, structure: Structure, tensors: list[Tensor]) -> _Attempts | None:
        if _XLAC.in_step() or _XLAC.is_tracing():
            return None
        for constant in structure.constants:
            if not isinstance(constant, _PLAIN):
                raise TypeError(
                    f"the arguments of {self._name} must be tensors on the device, numbers, strings or None, in any "
                    f"tuples, lists and dicts, but one is {_described(constant)}; move it, or close over it"
                )
        if any(tensor.requires_grad for tensor in tensors):
            raise ValueError(
                f"an argument of {self._name} requires a gradient; let the function close over it"
            )
        are_apart = len({x.untyped_storage()._cdata for x in tensors}) == len(tensors)
        key = (
            structure.key,
            *((x.shape, x.stride(), x.dtype, x.device) for x in tensors),
            are_apart,
            current_modes(),
        )
        if key not in self._attempts and len(self._attempts) < _MOST_SIGNATURES:
            self._attempts[key] = _Attempts(may_copy=are_apart)
        return self._attempts.get(key)

    def _replay(self, run: _Run, tensors: list[Tensor], attempts: _Attempts) -> list[Tensor] | None:
        if not run.host.holds():
            attempts.obstacle = (
                "a module's mode or an optimizer's settings keep changing; "
                "the learning rate may change only with capturable=True or fused=True"
            )
            return None
        run.host.send_rates()
        for copy, tensor in zip(run.arguments, tensors, strict=True):
            copy.copy_(tensor)

        def replay() -> list[Tensor] | None:
            if (results := run.step.replay()) is None:
                attempts.obstacle = (
                    "tensors that it uses are freed or replaced between its calls; call zero_grad inside it"
                )
            else:
                _write_back(run.written, run.arguments, tensors)
            return results

        results: list[Tensor] | None = self._in_step(replay)
        return results

    def _run(
        self, structure: Structure, tensors: list[Tensor], copies: list[Tensor], attempts: _Attempts
    ) -> Any:
        earlier, attempts.latest = attempts.latest, None
        host, values = HostState(), _XLAC._get_tensors_handle(copies)
        args, kwargs = structure.fill(copies)
        with host.watching():
            step = _XLAC.CapturedStep(copies)
            try:
                nesting, results = Structure.split(_detached(self._function(*args, **kwargs)))
                obstacle = step.finish(results)
            finally:
                step.abandon()
        written = [
            i
            for i, (old, new) in enumerate(zip(values, _XLAC._get_tensors_handle(copies), strict=True))
            if old != new
        ]
        _write_back(written, copies, tensors)
        if strange := [each for each in nesting.constants if not isinstance(each, _PLAIN)]:
            obstacle = f"it returns {_described(strange[0])}"
        if not (obstacle := obstacle or host.refusal):
            attempts.latest = _Run(step, host, copies, written, nesting)
            if earlier and not (obstacle := step.difference_from(earlier.step)):
                attempts.latest.is_confirmed = nesting.key == earlier.results.key
                obstacle = None if attempts.latest.is_confirmed else "it returns other numbers in each call"
        attempts.obstacle = obstacle or attempts.obstacle
        return nesting.fill(results)


_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)


def _described(value: object) -> str:
    return f"a {type(value).__name__}" + (f" on {value.device}" if isinstance(value, Tensor) else "")


def _detached(returned: Any) -> Any:
    """A clone shares its value, and costs nothing."""
    nesting, results = Structure.split(returned)
    return nesting.fill([result.detach().clone() for result in results])


def _write_back(positions: list[int], copies: list[Tensor], tensors: list[Tensor]) -> None:
    for i in positions:
        tensors[i].copy_(copies[i])
