"""A linear layer that never flattens its input, which programs written for torch_xla ask for."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

_Module = TypeVar("_Module", bound=nn.Module)


class XLAPatchedLinear(torch.autograd.Function):
    """`apply(input, weight, bias)` is `functional.linear`, written with `einsum` in both passes."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="xla")  # type: ignore[untyped-decorator]
    def forward(ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        ctx.save_for_backward(input, weight)
        output = torch.einsum("...i,oi->...o", input, weight)
        return output.clone() if bias is None else output + bias.to(output.dtype)

    @staticmethod
    @torch.amp.custom_bwd(device_type="xla")  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        input, weight = ctx.saved_tensors
        needs_input, needs_weight, *needs_bias = ctx.needs_input_grad
        return (
            torch.einsum("...o,oi->...i", grad, weight) if needs_input else None,
            torch.einsum("...o,...i->oi", grad, input) if needs_weight else None,
            torch.einsum("...o->o", grad) if any(needs_bias) else None,
        )


def xla_patched_nn_linear_forward(m: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    """Returns `m(input)`, computed by `XLAPatchedLinear`."""
    output: torch.Tensor = XLAPatchedLinear.apply(input, m.weight, m.bias)
    return output


class EinsumLinear(nn.Linear):
    """An `nn.Linear` that is computed by `XLAPatchedLinear`."""

    forward = xla_patched_nn_linear_forward


def apply_xla_patch_to_nn_linear(
    module: _Module,
    patched_function: Callable[[nn.Linear, torch.Tensor], torch.Tensor] = xla_patched_nn_linear_forward,
) -> _Module:
    """Makes the module's linear layers compute `patched_function(layer, input)`, in place, and returns the module.

    By default, a plain `nn.Linear` becomes an `EinsumLinear`. A layer with a `forward` of its own keeps it.
    """
    layers: list[Any] = [each for each in module.modules() if isinstance(each, nn.Linear)]
    for layer in layers:
        forward, patched = layer.forward, functools.partial(patched_function, layer)
        if isinstance(forward, functools.partial) and forward.args and _is_stock(forward.args[0]):
            # `checkpoint_module` has wrapped it.
            layer.forward = functools.partial(forward.func, patched, *forward.args[1:], **forward.keywords)
        elif type(layer) is nn.Linear and patched_function is xla_patched_nn_linear_forward:
            layer.__class__ = EinsumLinear
        elif _is_stock(forward):
            layer.forward = patched
    return module


def _is_stock(forward: object) -> bool:
    return getattr(forward, "__func__", None) is nn.Linear.forward
