"""Exchanges tensors with other libraries through DLPack. Both directions copy, by way of the host."""

from typing import Any

import torch
import torch.utils.dlpack


def to_dlpack(xla_tensor: torch.Tensor) -> Any:
    """Returns a DLPack capsule that holds a copy of the tensor in host memory."""
    return torch._C._to_dlpack(xla_tensor.detach().cpu().resolve_conj().resolve_neg())


def from_dlpack(ext_tensor: Any) -> torch.Tensor:
    """Returns a copy, on the current XLA device, of a DLPack capsule or of an object with `__dlpack__`."""
    return torch.utils.dlpack.from_dlpack(ext_tensor).to("xla")
