"""Moves nested data between the device and the host, and from there to a file."""

import os
import secrets
import shutil
from pathlib import Path
from typing import IO, Any

import torch

from torch_xla import _XLAC
from torch_xla._internal.data.nested import map_tensors
from torch_xla._internal.data.saving import saving_as_cpu
from torch_xla._internal.device.indices import DeviceLike, index_of


def view_key(tensor: torch.Tensor) -> object:
    """Equal for device tensors that are the same view of one storage."""
    flags = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return _XLAC._xla_get_tensor_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), flags


def to_cpu(data: Any) -> Any:
    """Tensors that are the same view of one storage, as tied weights are, stay so."""
    copies: dict[object, torch.Tensor] = {}

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != "xla":
            return tensor
        view = view_key(tensor)
        if view not in copies:
            copies[view] = tensor.detach().cpu()
        return _like(tensor, copies[view].detach())

    return map_tensors(data, convert)


def to_device(data: Any, device: DeviceLike) -> Any:
    target = torch.device("xla", index_of(device))
    return map_tensors(
        data, lambda tensor: _like(tensor, tensor.detach().to(target)) if tensor.is_cpu else tensor
    )


def _like(original: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(moved, original.requires_grad)
    return moved.requires_grad_(original.requires_grad)


@saving_as_cpu()
def save(data: Any, destination: str | os.PathLike[str] | IO[bytes]) -> None:
    """The device's tensors will load as the CPU's. A file is replaced only once the new one is whole."""
    if not isinstance(destination, str | os.PathLike):
        torch.save(data, destination)
        return
    path = Path(os.path.expanduser(destination)).resolve()
    if path.exists() and not path.is_file():  # Such as a pipe, which must not be replaced.
        torch.save(data, path)
        return
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            torch.save(data, file)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
