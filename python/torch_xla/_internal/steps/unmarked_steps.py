"""Ends the steps of a training loop that has no marker.

It watches optimizers and backward passes, and waits until one of them runs again with no marker in between,
so that a loop with markers is never cut. The flush itself waits for the next operator.
"""

import threading
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_xla import _XLAC
from torch_xla._internal.base import settings
from torch_xla._internal.steps import undone_steps

# Iterations that may pass without a marker: in a program that has had none, and in one that has.
_PATIENCE, _PATIENCE_AFTER_A_MARKER = 1, 4
# The same for backward passes where no optimizer steps, as when the loop updates its weights by hand.
_PATIENCE_WITHOUT_OPTIMIZER = 16
# A marker that has once come after up to this many iterations is waited for from then on.
_LONGEST_GAP = 256


class _Loop(threading.local):
    def __init__(self) -> None:
        self.patience, self.backward_patience = _PATIENCE, _PATIENCE_WITHOUT_OPTIMIZER
        self.position = -1
        self.start_afresh()

    def start_afresh(self) -> None:
        self.steps: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
        self.iteration: list[int] = []  # The ids of the optimizers that have stepped in this one.
        self.last_of_iteration: int | None = None
        self.backwards = 0  # Since the last optimizer step.
        self.accumulates = False


_loop = _Loop()


def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_optimizer)
    register_optimizer_step_post_hook(_after_optimizer)
    undone_steps.watch_optimizers()


def note_marker() -> None:
    def waited_for(gap: int) -> int:
        return gap if gap <= _LONGEST_GAP else 0

    _loop.patience = max(
        _loop.patience, _PATIENCE_AFTER_A_MARKER, waited_for(max(_loop.steps.values(), default=0))
    )
    _loop.backward_patience = max(_loop.backward_patience, waited_for(_loop.backwards))
    _loop.start_afresh()


def note_backward() -> None:
    if not _is_watching():
        return
    _loop.backwards += 1
    if _loop.accumulates or _loop.backwards > _loop.backward_patience:
        _XLAC.end_unmarked_step(True)


def _is_watching() -> bool:
    if torch.compiler.is_compiling() or _XLAC.started_device_type() is None:
        return False
    return not _XLAC.in_step() and not _XLAC.is_tracing() and settings.flag("LAZULI_AUTO_SYNC")


def _before_optimizer(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """The last backward pass of an iteration and the update belong in one program."""
    if _is_watching() and _loop.backwards:
        _XLAC.end_unmarked_step(False)


def _after_optimizer(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    # Nothing new is recorded when a subclass's step returns, or by an optimizer on the CPU.
    if not _is_watching() or _XLAC.tape_position() == _loop.position:
        return
    _loop.position = _XLAC.tape_position()
    _loop.steps[optimizer] = steps = _loop.steps.get(optimizer, 0) + 1
    if id(optimizer) in _loop.iteration:
        _loop.last_of_iteration, _loop.iteration = _loop.iteration[-1], []
    _loop.iteration.append(id(optimizer))
    backwards, _loop.backwards = _loop.backwards, 0
    if steps <= _loop.patience:
        return
    if backwards:
        _loop.accumulates = backwards > 1
    if id(optimizer) == _loop.last_of_iteration:
        _loop.iteration = []
        _XLAC.end_unmarked_step(True)
