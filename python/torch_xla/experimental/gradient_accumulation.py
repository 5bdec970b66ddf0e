"""Sums the gradients of several small batches in a loop, so that the program holds one of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from torch_xla._internal.tracing import loops
from torch_xla._internal.tracing.trace import current_trace


@_disable_dynamo
def gradient_accumulation(
    train_step: Callable[..., Any],
    iterable_tensors: Sequence[Tensor],
    model: torch.nn.Module,
    *carried_tensors: Tensor,
) -> Any:
    """Runs the forward and backward pass of each batch, and adds the gradients of the mean loss to `.grad`.

    Args:
        train_step: Takes one slice of each iterable tensor, and then the carried tensors. Returns the loss, and
            then the next carried tensors if there are any. It is traced, as `scan`'s function is.
        iterable_tensors: The batches, along the first dimension.
        model: The module that is trained. Any other tensor that `train_step` uses gets its gradient too.
        carried_tensors: Pass from each batch to the next, without gradients.

    Returns:
        The mean loss, and then the last carried tensors if there are any.
    """
    batches = tuple(iterable_tensors)
    count = loops.common_length("gradient_accumulation: iterable_tensors", batches)
    if count == 0:
        raise ValueError("gradient_accumulation: iterable_tensors has no batches")
    totals: list[tuple[Tensor, Tensor]] = []

    def one_batch(carried: tuple[Tensor, ...], batch: tuple[Tensor, ...]) -> tuple[Any, Any]:
        trace = current_trace()
        with torch.enable_grad():
            batch = tuple(x.detach().requires_grad_(x.requires_grad) for x in batch)
            loss, *following = loops.as_tuple(train_step(*batch, *(x.detach() for x in carried)))
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise ValueError(
                    "gradient_accumulation: train_step must first return a loss: one number, with a gradient"
                )
            trace.backward([loss / count], [torch.ones_like(loss)])
        for tensor, each in list(trace.closures):
            if each.root.grad is not None:
                totals.append((tensor, torch.zeros_like(each.root.grad)))
                trace.close_over(totals[-1][1]).add_(each.root.grad)
        return tuple(x.detach() for x in following), (loss.detach(), [x.grad for x in batch])

    with torch.no_grad():
        carried, (losses, batch_grads) = loops.scan(one_batch, carried_tensors, batches, count)
    totals += ((x, grad) for x, grad in zip(batches, batch_grads, strict=True) if grad is not None)
    # Through autograd, so that hooks run, and tensors that are not leaves pass their gradients on.
    torch.autograd.backward([tensor for tensor, _ in totals], [total for _, total in totals])
    return (losses.mean(0), *carried) if carried else losses.mean(0)
