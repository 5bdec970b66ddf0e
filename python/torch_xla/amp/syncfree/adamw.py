"""AdamW that skips on the device."""

import torch

from torch_xla.amp.syncfree.adam import Adam


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the same arguments, whose `step` also takes `found_inf`."""
