"""SGD that skips on the device."""

from typing import Any

import torch

from torch_xla.amp.syncfree._skipping import Closure, should_skip, without_hooks


class SGD(torch.optim.SGD):
    """`torch.optim.SGD`, with the same arguments, whose `step` also takes `found_inf`."""

    def step(self, closure: Closure = None, found_inf: torch.Tensor | None = None) -> Any:
        """Takes a step, unless the one element of `found_inf` is not zero. Returns the closure's loss."""
        if found_inf is None:
            if not any("step" in state for state in self.state.values()):
                return without_hooks(torch.optim.SGD.step)(self, closure)
            found_inf = torch.zeros((), device="cpu")
        skip = should_skip(found_inf)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        self._update(param, param.grad, group, skip.to(param.device))
        return loss

    def _update(
        self, param: torch.Tensor, grad: torch.Tensor, group: dict[str, Any], skip: torch.Tensor
    ) -> None:
        direction = -grad if group["maximize"] else grad
        if group["weight_decay"] != 0:
            direction = direction + group["weight_decay"] * param
        if group["momentum"] != 0:
            velocity = self._advance_velocity(self.state[param], direction, group, skip)
            direction = direction + group["momentum"] * velocity if group["nesterov"] else velocity
        param.copy_(torch.where(skip, param, param - group["lr"] * direction))

    @staticmethod
    def _advance_velocity(
        state: dict[str, Any], direction: torch.Tensor, group: dict[str, Any], skip: torch.Tensor
    ) -> torch.Tensor:
        """The first step that is taken is not dampened, and only the device knows which that is."""
        has_moved = state.get("momentum_buffer") is not None
        previous = state["momentum_buffer"] if has_moved else torch.zeros_like(direction)
        steps = state.get("step", torch.tensor(float(has_moved), device="cpu")).to(direction.device)
        dampened = group["momentum"] * previous + (1 - group["dampening"]) * direction
        velocity = torch.where(steps == 0, direction, dampened)
        state.update(momentum_buffer=torch.where(skip, previous, velocity), step=steps + ~skip)
        return velocity
