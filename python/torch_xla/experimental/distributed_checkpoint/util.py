"""Prepares an optimizer to be restored."""

from typing import TypeVar

import torch

from torch_xla import _XLAC

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)


def prime_optimizer(optimizer: _Optimizer) -> _Optimizer:
    """Gives a new optimizer its state, sharded like the parameters, for a checkpoint to be loaded into.

    It takes one step with zero gradients, and puts the parameters and their gradients back. A parameter that has
    state already is left alone. Returns the optimizer.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    before = [(parameter.detach().clone(), parameter.grad) for parameter in parameters]
    try:
        for parameter in parameters:
            needs_state = parameter.requires_grad and not optimizer.state.get(parameter)
            parameter.grad = torch.zeros_like(parameter) if needs_state else None
        optimizer.step()
    finally:
        for parameter, (value, grad) in zip(parameters, before, strict=True):
            parameter.detach().copy_(value)
            parameter.grad = grad
    _XLAC.flush()
    return optimizer
