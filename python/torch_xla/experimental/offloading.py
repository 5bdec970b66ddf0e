"""Keeps activations and optimizer state in the host's memory while the device does not need them.

A device without such memory gives the same values, and warns once that nothing was saved.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from torch_xla import _XLAC
from torch_xla._internal.device import offloading
from torch_xla._internal.device.wrappers import stored_tensors

__all__ = [
    "is_on_host",
    "offload_optimizer_state",
    "offloading_partition",
    "place_to_device",
    "place_to_host",
]


def place_to_host(t: Tensor) -> Tensor:
    """Returns a copy whose data is in the host's memory. It is still an xla tensor, and passes gradients on.

    An operator that reads it has it fetched, and one that writes to it leaves it on the device. `None` gives `None`.
    """
    return None if t is None else torch.ops.xla.place_to_host(t)  # type: ignore[no-any-return]


def place_to_device(t: Tensor) -> Tensor:
    """Returns a copy in the device's memory, so that the operators that read it share one fetch."""
    return None if t is None else torch.ops.xla.place_to_device(t)  # type: ignore[no-any-return]


def to_host_backward(ctx: Any, grad: Tensor) -> Tensor:
    """The gradient of either move: it stays on the device."""
    return grad


to_device_backward = to_host_backward

for _name, _move in ("xla::place_to_host", offloading.offload_), ("xla::place_to_device", offloading.fetch_):
    torch.library.define(_name, "(Tensor t) -> Tensor")
    torch.library.impl(_name, "default", lambda t, move=_move: offloading.moved_copy(move, t))
    torch.library.register_fake(_name, torch.empty_like)
    torch.library.register_autograd(_name, to_host_backward)


def is_on_host(tensor: Tensor) -> bool:
    """Whether the tensor has been offloaded, on a device that can do so."""
    return any(_XLAC.is_offloaded(each) and _XLAC.has_host_memory() for each in stored_tensors(tensor))


def offloading_partition(*args: Any, **kwargs: Any) -> NoReturn:
    """A `partition_fn` for `scan` and `scan_layers`: each iteration keeps its carry on the host, and runs again."""
    raise TypeError(
        "offloading_partition is not to be called; pass it to scan or scan_layers as partition_fn"
    )


def offload_optimizer_state(optimizer: torch.optim.Optimizer) -> RemovableHandle:
    """Keeps the optimizer's state in the host's memory between its steps, until the handle is removed.

    Each step fetches the state, and moves it back, within the step's program. Wrappers such as Accelerate's and
    `ZeroRedundancyOptimizer` are looked through.
    """
    while inner := getattr(optimizer, "base_optimizer", None) or getattr(optimizer, "optimizer", None):
        optimizer = inner
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"offload_optimizer_state: expected an optimizer, but got a {type(optimizer).__name__}"
        )
    _offload_state(optimizer)
    return optimizer.register_step_post_hook(_offload_state)


def _offload_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for value in tree_leaves(list(optimizer.state.values())):
        offloading.offload_(value)
