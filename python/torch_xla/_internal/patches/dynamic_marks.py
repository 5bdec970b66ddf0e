"""Passes Dynamo's marks of dynamic dimensions on to the device, with `torch.compile` or without."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla._internal.device import varying_sizes


def mark_on_device_too(mark: Callable[..., None], t: Any, index: Any, **options: Any) -> None:
    mark(t, index, **options)
    if isinstance(t, torch.Tensor) and t.device.type == "xla":
        for dim in index if isinstance(index, list | tuple) else [index]:
            varying_sizes.mark(t, dim, largest=options.get("max"))
