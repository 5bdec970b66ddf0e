"""Lets `torch.optim` treat the device as it treats CUDA."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from torch_xla import _XLAC
from torch_xla._internal.device.wrappers import is_dtensor

# The state that optimizers read as Python numbers, unless they are fused or capturable.
_HOST_STATE = ("step", "mu_product")


def with_xla(list_devices: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    devices = list_devices(*args, **kwargs)
    return devices if "xla" in devices else [*devices, "xla"]


def fused_by_default(
    adam: Callable[..., None], params: list[torch.Tensor], *args: Any, **kwargs: Any
) -> None:
    """One operator for all the parameters. Narrow floats keep the other form, which rounds at other points."""
    is_open = len(args) == 5 and kwargs.get("fused") is None and kwargs.get("foreach") is None
    if torch.compiler.is_compiling() or not is_open or not params:
        return adam(params, *args, **kwargs)
    *state, steps = args
    own, *state = _shards_if_alike([params, *state])
    if not _suits_fused_form(own, [*state, steps], kwargs):
        return adam(params, *args, **kwargs)
    torch.autograd.graph.increment_version(params)
    return adam(own, *state, steps, **{**kwargs, "fused": True})


def _shards_if_alike(lists: list[list[Any]]) -> list[list[Any]]:
    """An elementwise update of `DTensor`s that are split alike is that of their shards.

    The lists are the parameters, their gradients, and each kind of state.
    """
    params, grads, *state = lists
    if not params[0].is_xla or _XLAC.are_plain_float32([params]) or not any(map(is_dtensor, params)):
        return lists
    layouts = list(map(_layout_of, params))
    if any(tensors and list(map(_layout_of, tensors)) != layouts for tensors in state):
        return lists
    for param, grad in zip(params, grads, strict=True):
        if _mesh_of(param) != _mesh_of(grad) or _is_partial(param):
            return lists
    grads = [
        grad if _layout_of(grad) == layout else grad.redistribute(placements=param.placements)
        for param, grad, layout in zip(params, grads, layouts, strict=True)
    ]
    return [[x._local_tensor if is_dtensor(x) else x for x in tensors] for tensors in (params, grads, *state)]


def _mesh_of(tensor: Any) -> object:
    return tensor.device_mesh if is_dtensor(tensor) else None


def _layout_of(tensor: Any) -> object:
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def _is_partial(tensor: Any) -> bool:
    return is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements)


def one_by_one_if_unlike(
    choose: Callable[..., tuple[bool, bool]], params: list[torch.Tensor], *args: Any, **kwargs: Any
) -> tuple[bool, bool]:
    """Whether to use the fused and the `foreach` form.

    Neither takes `DTensor`s of two meshes, or plain tensors beside them. On PyTorch 2.11, `foreach` also loses the
    momentum of a gradient that is a partial sum.
    """
    is_on_device = any(each.device.type == "xla" for each in filter(is_dtensor, params))
    if is_on_device and any(
        _mesh_of(each) != _mesh_of(params[0]) or _is_partial(each.grad) for each in params
    ):
        return False, False
    return choose(params, *args, **kwargs)


def _suits_fused_form(
    params: list[torch.Tensor], lists: Sequence[list[torch.Tensor]], options: dict[str, Any]
) -> bool:
    *state, steps = lists
    if not _XLAC.are_plain_float32([params, *state]) or options.get("differentiable"):
        return False
    is_capturable = options.get("capturable")
    numbers = ("beta1", "beta2", "weight_decay", "eps", *([] if is_capturable else ["lr"]))
    if any(isinstance(options[name], torch.Tensor) for name in numbers):
        return False
    if is_capturable:
        return _XLAC.are_plain_float32([steps])
    return all(step.is_cpu and step.dim() == 0 for step in steps)


def place_loaded_state(
    place: Callable[..., torch.Tensor],
    param: torch.Tensor,
    value: torch.Tensor,
    param_id: int,
    param_groups: list[dict[Any, Any]],
    key: Hashable = None,
) -> torch.Tensor:
    """A step count that was loaded onto the device would be read back in every step, and split it.

    Other state is sharded like its parameter.
    """
    if param.device.type == "xla" and key in _HOST_STATE and value.numel() == 1:
        group = next((group for group in param_groups if param_id in group["params"]), {})
        # The optimizers that have the choice say so. Any other may want its count where it was.
        if group.get("capturable") is False and not group.get("fused"):
            return value.cpu()
    placed = place(param, value, param_id, param_groups, key)
    if _XLAC.is_spmd() and _XLAC.has_cell(param) and _XLAC.has_cell(placed) and placed.shape == param.shape:
        sharding = _XLAC.sharding_of(param)
        if sharding is not None and _XLAC.is_marked(param):
            _XLAC.mark_sharding(placed, sharding)
    return placed
