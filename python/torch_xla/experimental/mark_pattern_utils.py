"""Marks a part of a model as one `stablehlo.composite`, which a compiler may replace with a kernel of its own."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.interop import composites

# For each composite whose outputs have not come yet: where on the tape it starts, and its inputs.
_open: dict[str, tuple[int, list[Tensor]]] = {}


class StableHLOCompositeBuilder:
    """What is computed from the marked inputs to the marked outputs becomes the composite's body.

    The marks survive `torch.export`, pass gradients, and change nothing on other devices.

    Args:
        name: StableHLO asks for a namespace, as in `"my.rms_norm"`.
        attr: Numbers, strings, and lists and dicts of those.
    """

    def __init__(self, name: str, attr: Mapping[str, Any] | None = None) -> None:
        self.name, self.attr, self.id = name, attr, _new_id()
        self._attributes = _describe(name, attr)

    def mark_inputs(self, *xs: Tensor) -> Any:
        """Returns the tensors to compute from: one, or a tuple."""
        return _one_or_tuple(_mark(list(xs), self.id, ""))

    def mark_outputs(self, *xs: Tensor) -> Any:
        """Returns the tensors to go on with: one, or a tuple."""
        return _one_or_tuple(_mark(list(xs), self.id, self._attributes))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _new_id() -> str:
    return uuid.uuid4().hex


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _describe(name: str, attr: Mapping[str, Any] | None) -> str:
    return composites.describe(name, attr)


def _one_or_tuple(tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


@torch.library.custom_op("xla::mark_composite", mutates_args=())
def _mark(tensors: list[Tensor], id: str, attributes: str) -> list[Tensor]:
    """Outputs come with the composite's attributes, and inputs with none."""
    copies = [tensor.clone() for tensor in tensors]
    if not all(map(_XLAC.has_cell, tensors)):
        return copies
    if not attributes:
        _open.setdefault(id, (_XLAC.tape_position(), []))[1].extend(copy.clone() for copy in copies)
        return copies
    if id not in _open:
        raise RuntimeError("mark_outputs: call mark_inputs first, and then give all the outputs in one call")
    start, inputs = _open.pop(id)
    results = composites.record(start, inputs, copies, attributes)
    return [copy.copy_(result) for copy, result in zip(copies, results, strict=True)]


_mark.register_fake(lambda tensors, id, attributes: [torch.empty_like(tensor) for tensor in tensors])
_mark.register_autograd(lambda ctx, grads: (list(grads), None, None))
