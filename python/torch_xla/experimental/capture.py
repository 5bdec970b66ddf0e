"""Steps that run without their Python code."""

import functools
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

from torch_xla._internal.tracing.captured import Captured
from torch_xla.torch_xla import compile

_P = ParamSpec("_P")
_R = TypeVar("_R")


class CapturedStep(Generic[_P, _R]):
    """What `capture` returns."""

    def __init__(self, function: Callable[_P, _R]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        functools.update_wrapper(self, function, updated=())
        self._captured = Captured(function, name, compile(lambda work: work(), name=name))

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        result: _R = self._captured(args, kwargs)
        return result

    def reset(self) -> None:
        """Makes the next calls run the code again. Call it after changing what the function does."""
        self._captured.reset()


def capture(function: Callable[_P, _R]) -> CapturedStep[_P, _R]:
    """Makes each call of `function` one step, as `torch_xla.compile` does, but soon stops running its code.

    Once two calls in a row have recorded the same work, later calls only launch its program, on the current values of
    the arguments, parameters, buffers and optimizer state. The host's time then does not depend on the number of
    operators. Random operators draw anew. As in a CUDA graph, nothing else that the code does in Python happens again.

    An optimizer that counts its steps needs `capturable=True` or `fused=True`. With either, a scheduler may change the
    learning rate between calls. A function that cannot be captured goes on running its code, and warns once of why.

    Args:
        function: It takes and returns tensors on the device, numbers and strings, in any tuples, lists and dicts. The
            tensors that it returns are detached.
    """
    return CapturedStep(function)
