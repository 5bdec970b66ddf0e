"""Adam that skips on the device."""

from typing import Any

import torch

from torch_xla.amp.syncfree._skipping import Closure, should_skip, without_hooks


class Adam(torch.optim.Adam):
    """`torch.optim.Adam`, with the same arguments, whose `step` also takes `found_inf`."""

    def step(self, closure: Closure = None, found_inf: torch.Tensor | None = None) -> Any:
        """Takes a step, unless the one element of `found_inf` is not zero. Returns the closure's loss."""
        step = without_hooks(torch.optim.Adam.step)
        if found_inf is None:
            return step(self, closure)
        self.found_inf = should_skip(found_inf).float()
        try:
            self._become_fused()
            return step(self, closure)
        finally:
            del self.found_inf

    def _become_fused(self) -> None:
        """The fused step is the one that can skip. It counts its steps on the device."""
        for group in self.param_groups:
            if group["fused"]:
                continue
            group.update(fused=True, foreach=False)
            for param in group["params"]:
                if state := self.state.get(param):
                    state["step"] = state["step"].to(param.device, torch.float32)
