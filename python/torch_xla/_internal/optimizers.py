"""Lets `torch.optim` treat the device as it treats CUDA."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.optim.optimizer
import torch.utils._foreach_utils

from torch_xla._internal.patching import wrap

# The state that optimizers read as Python numbers, unless they are fused or capturable.
_HOST_STATE = ("step", "mu_product")


def install() -> None:
    wrap(torch.utils._foreach_utils, "_get_foreach_kernels_supported_devices", _with_xla)
    wrap(torch.utils._foreach_utils, "_get_fused_kernels_supported_devices", _with_xla)
    wrap(sys.modules["torch.optim.optimizer"], "_get_capturable_supported_devices", _with_xla)
    wrap(torch.optim.Optimizer, "_process_value_according_to_param_policy", _place_loaded_state)


def _with_xla(list_devices: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    devices = list_devices(*args, **kwargs)
    return devices if "xla" in devices else [*devices, "xla"]


def _place_loaded_state(
    place: Callable[..., torch.Tensor],
    param: torch.Tensor,
    value: torch.Tensor,
    param_id: int,
    param_groups: list[dict[Any, Any]],
    key: Hashable = None,
) -> torch.Tensor:
    """A step count that was loaded onto the device would be read back in every step, and split it."""
    if param.device.type == "xla" and key in _HOST_STATE and value.numel() == 1:
        group = next((group for group in param_groups if param_id in group["params"]), {})
        # The optimizers that have the choice say so. Any other may want its count where it was.
        if group.get("capturable") is False and not group.get("fused"):
            return value.cpu()
    return place(param, value, param_id, param_groups, key)
