"""Mixed precision. `torch.autocast("xla")` and `torch.amp.GradScaler("xla")` work too."""

from torch_xla.amp import syncfree
from torch_xla.amp.autocast_mode import autocast
from torch_xla.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast", "syncfree"]
