"""What the optimizers that skip on the device share."""

from collections.abc import Callable
from typing import Any

import torch

Closure = Callable[[], Any] | None


def should_skip(found_inf: torch.Tensor) -> torch.Tensor:
    if found_inf.numel() != 1:
        raise ValueError(f"found_inf must have one element, but has the shape {list(found_inf.shape)}")
    return found_inf.reshape(()) != 0


def without_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch wraps the `step` of each class that has had an instance, and hooks must run only once."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[attr-defined]
