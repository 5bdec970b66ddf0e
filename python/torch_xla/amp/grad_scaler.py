"""Loss scaling for float16."""

import inspect
from typing import Any

import torch


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler` for the XLA device, with the same methods.

    To skip a step that overflowed, it has to read from the device, which splits the step's program. It does
    not with a fused optimizer, with one from `syncfree`, or with `use_zero_grad`.

    Args:
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` steps in a row without an overflow.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: See `growth_factor`.
        enabled: False makes every method pass its call through.
        use_zero_grad: Take a step that overflowed with zero gradients, in place of skipping it. Momentum and
            weight decay then still move the parameters.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        use_zero_grad: bool = False,
    ) -> None:
        super().__init__("xla", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self.use_zero_grad = use_zero_grad

    def _maybe_opt_step(
        self, optimizer: torch.optim.Optimizer, optimizer_state: dict[str, Any], *args: Any, **kwargs: Any
    ) -> float | None:
        flags = optimizer_state["found_inf_per_device"].values()
        found_inf = torch.stack([flag.to("xla") for flag in flags]).sum()
        if "found_inf" in inspect.signature(optimizer.step).parameters:
            kwargs["found_inf"] = found_inf
        elif self.use_zero_grad:
            for group in optimizer.param_groups:
                for grad in (param.grad for param in group["params"] if param.grad is not None):
                    grad.masked_fill_((found_inf != 0).to(grad.device), 0)
        else:
            return super()._maybe_opt_step(optimizer, optimizer_state, *args, **kwargs)
        loss: float | None = optimizer.step(*args, **kwargs)
        return loss
