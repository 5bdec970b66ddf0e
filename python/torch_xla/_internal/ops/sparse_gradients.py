"""The device has no sparse tensors, so what asks for a sparse gradient gets the same values in a dense one."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


@functools.cache
def _warn_once(argument: str, function: str) -> None:
    warnings.warn(
        f"{function}: the xla device has no sparse tensors, so {argument}=True gives a dense gradient",
        stacklevel=1,
    )


def _embedding(*args: Any) -> Any:
    _warn_once("sparse", "embedding")
    return aten.embedding_dense_backward(*args)


def _gather(x: Tensor, dim: int, index: Tensor, grad: Tensor) -> Any:
    _warn_once("sparse_grad", "gather")
    return aten.gather_backward(grad, x, dim, index, False)


def embedding_bag(*args: Any) -> Any:
    """The decomposition of `_embedding_bag_backward`, whose lowering declines only a sparse gradient."""
    _warn_once("sparse", "embedding_bag")
    *before, _sparse, per_sample_weights, padding_idx = args
    return aten._embedding_bag_backward(*before, False, per_sample_weights, padding_idx)


# PyTorch composes these, so they need kernels ahead of autograd.
KERNELS: dict[str, Callable[..., Any]] = {
    "aten::embedding_sparse_backward": _embedding,
    "aten::_gather_sparse_backward": _gather,
}


def register() -> None:
    for name, kernel in KERNELS.items():
        torch.library.impl(name, ("AutogradXLA", "XLA"), kernel)


def sparse_adam_step(
    step: Callable[..., Any], optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None = None
) -> Any:
    """`SparseAdam.step`, which itself gets only the parameters on other devices."""
    ours = [(x, group) for group in optimizer.param_groups for x in group["params"] if x.is_xla]
    if not ours:
        return step(optimizer, closure)
    with torch.enable_grad():
        loss = closure() if closure is not None else None
    grads = [x.grad for x, _ in ours]
    try:
        for x, _ in ours:
            x.grad = None
        step(optimizer)
    finally:
        for (x, _), grad in zip(ours, grads, strict=True):
            x.grad = grad
    with torch.no_grad():
        for (x, group), grad in zip(ours, grads, strict=True):
            if grad is not None:
                _update_used_rows(x, grad, optimizer.state[x], group)
    return loss


def _update_used_rows(x: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    """A row counts as having been looked up if any of its gradient is not zero."""
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(x), exp_avg_sq=torch.zeros_like(x))
    state["step"] += 1
    is_used = (grad != 0).any(tuple(range(1, x.dim())), keepdim=True)
    beta1, beta2 = group["betas"]
    mean, square = state["exp_avg"], state["exp_avg_sq"]
    mean.copy_(torch.where(is_used, mean.lerp(-grad if group.get("maximize") else grad, 1 - beta1), mean))
    square.copy_(torch.where(is_used, square.lerp(grad.square(), 1 - beta2), square))
    size = group["lr"] * math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
    x.sub_(torch.where(is_used, size * (mean / (square.sqrt() + group["eps"])), 0))
