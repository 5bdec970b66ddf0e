"""Which `torch.nn.Module` an operator belongs to.

It reads the stack, since global hooks would make Dynamo compile again. In the backward pass, the autograd node's
number says where in the forward pass it was made.
"""

import bisect
import sys
import threading
import weakref
from types import FrameType

import torch
from torch.nn import Module

_CALL = Module._call_impl.__code__
_MOST_NODES = 1 << 20


class _Known(threading.local):
    def __init__(self) -> None:
        # For each outermost module, the paths of those inside it, by their ids.
        self.paths: weakref.WeakKeyDictionary[Module, dict[int, str]] = weakref.WeakKeyDictionary()
        # The number of autograd's next node, and the module, at each operator of the forward passes.
        self.numbers: list[int] = []
        self.owners: list[str] = []


_known = _Known()


def forget() -> None:
    global _known
    _known = _Known()


def current() -> str:
    """Such as `Net.layers.0.mlp`, or empty outside every module."""
    if (node := torch._C._current_autograd_node()) is not None:
        at = bisect.bisect_right(_known.numbers, node._sequence_nr())
        return _known.owners[at] if at < len(_known.owners) else ""
    path, number = _path_on_stack(), torch.autograd._get_sequence_nr()
    if not _known.numbers or number > _known.numbers[-1]:
        if len(_known.numbers) == _MOST_NODES:
            del _known.numbers[: _MOST_NODES // 2], _known.owners[: _MOST_NODES // 2]
        _known.numbers.append(number)
        _known.owners.append(path)
    return path


def _path_on_stack() -> str:
    called: list[Module] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _CALL:
            called.append(frame.f_locals["self"])
        frame = frame.f_back
    if not called:
        return ""
    root = called[-1]
    if root not in _known.paths:
        _known.paths[root] = {id(part): path for path, part in root.named_modules(prefix=type(root).__name__)}
    paths = _known.paths[root]
    return next(paths[id(module)] for module in called if id(module) in paths)
