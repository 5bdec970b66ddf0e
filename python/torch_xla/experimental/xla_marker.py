"""Marks the boundary of a `stablehlo.composite` one tensor at a time, with `torch.ops.xla.mark_tensor`.

`mark_pattern_utils.StableHLOCompositeBuilder` does the same in two calls.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.interop import composites, mlir

_Pairs = tuple[tuple[str, Any], ...]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def serialize_composite_attr(attr: Mapping[str, Any] | None) -> _Pairs | None:
    """Returns a composite's attributes in the form that an operator can take."""
    if attr is None:
        return None
    if not isinstance(attr, Mapping):
        raise ValueError(f"a composite's attributes must be a dict, but got {attr!r}")
    mlir.attribute(attr)
    return tuple(attr.items())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def deserialize_composite_attr(attr: _Pairs | None) -> dict[str, Any] | None:
    """Undoes `serialize_composite_attr`."""
    return None if attr is None else dict(attr)


def mark_tensor(
    x: Tensor, name: str, pos: int, id: str, is_input: bool, attr: _Pairs | None = None
) -> Tensor:
    """Returns a copy of `x` to go on with. What is computed from the inputs to the outputs is the composite's body.

    Only the operator survives `torch.export` and passes gradients. On other devices it is only a copy.

    Args:
        x: An input or an output of the composite. Mark all the inputs first.
        name: StableHLO asks for a namespace, as in `"my.rms_norm"`.
        pos: Its position among the inputs, or among the outputs.
        id: Tells this use of the name from the others.
        is_input: Which of the two it is.
        attr: From `serialize_composite_attr`, with any of the outputs.
    """
    if not _XLAC.has_cell(x):
        return x.clone()
    if is_input:
        return composites.mark_input(x, name, pos, id)
    return composites.mark_output(x, name, pos, id, dict(attr or ()))


mark_tensor_xla = mark_tensor


def mark_tensor_meta(
    x: Tensor, name: str, pos: int, id: str, is_input: bool, attr: _Pairs | None = None
) -> Tensor:
    """Gives the shape and strides of the result, for tracing."""
    return torch.empty_like(x)


torch.library.define(
    "xla::mark_tensor", "(Tensor x, str name, int pos, str id, bool is_input, Any? attr=None) -> Tensor"
)
torch.library.impl("xla::mark_tensor", "CompositeExplicitAutograd", mark_tensor)
torch.library.register_fake("xla::mark_tensor", mark_tensor_meta)
torch.library.register_autograd(
    "xla::mark_tensor", lambda ctx, grad: (grad, *[None] * (len(ctx.needs_input_grad) - 1))
)
