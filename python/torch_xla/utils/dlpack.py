"""Exchanges tensors with other libraries through DLPack, without a copy on the CPU and on CUDA.

What is shared is a tensor's present value. A write on the device makes a new value, which the other library does not
see. A write by the other library shows in the tensor, in its unwritten clones, and in recorded work that has not run.
"""

from typing import Any

import torch
import torch.utils.dlpack

from torch_xla import _XLAC


def to_dlpack(xla_tensor: torch.Tensor) -> Any:
    """Computes the tensor, and returns a DLPack capsule of its memory, in row-major order.

    A view that is not its whole storage is copied first. In SPMD mode and on other plugins, the copy is on the host.
    """
    shared = _XLAC.lend_memory(xla_tensor)
    if shared is None:
        shared = xla_tensor.detach().cpu().resolve_conj().resolve_neg()
    return torch._C._to_dlpack(shared)


def from_dlpack(ext_tensor: Any) -> torch.Tensor:
    """Returns a tensor on the current XLA device, from a DLPack capsule or an object with `__dlpack__`.

    It is a copy unless the data is in that device's memory, contiguous, and aligned to 64 bytes.
    """
    foreign = torch.utils.dlpack.from_dlpack(ext_tensor)
    if foreign.is_cuda:
        torch.cuda.current_stream(foreign.device).synchronize()
    borrowed = _XLAC.borrow_memory(foreign)
    return foreign.to("xla") if borrowed is None else borrowed
