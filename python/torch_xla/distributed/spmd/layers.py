"""Changes to a model's layers that programs written for torch_xla's SPMD ask for."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from torch_xla import _XLAC
from torch_xla._internal.patched_linear import EinsumLinear as EinsumLinear
from torch_xla._internal.patched_linear import XLAPatchedLinear as XLAPatchedLinear
from torch_xla._internal.patched_linear import apply_xla_patch_to_nn_linear as apply_xla_patch_to_nn_linear
from torch_xla._internal.patched_linear import xla_patched_nn_linear_forward as xla_patched_nn_linear_forward


def apply_backward_optimization_barrier(m: nn.Module) -> None:
    """Makes the backward pass finish the gradients of a module's parameters before it goes on to earlier layers.

    Otherwise XLA may leave all of those to the end, and keep every layer's activations until then.
    """
    # A backward hook on the module would forbid writing to its outputs.
    m.register_forward_pre_hook(_watch_inputs, with_kwargs=True)


def _watch_inputs(module: nn.Module, args: Any, kwargs: Any) -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, torch.Tensor) and value.grad_fn is not None:
                value.register_hook(functools.partial(_wait_for_gradients, module))


def _wait_for_gradients(module: nn.Module, grad: torch.Tensor | None) -> None:
    grads = [grad, *(parameter.grad for parameter in module.parameters())]
    _XLAC.optimization_barrier([each for each in grads if each is not None and _XLAC.has_cell(each)])
