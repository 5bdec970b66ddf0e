"""Saves nested data one tensor at a time, so that the host never holds more than one of them.

`path` has the data with a `TensorReference` in place of each device tensor, and the folder
`path + ".tensors"` has a `torch.save` file for each of those. Files that torch_xla wrote load too.
"""

import os
import shutil
from pathlib import Path
from typing import Any

import torch

import torch_xla.core.xla_model as xm
from torch_xla import _XLAC
from torch_xla._internal.base import scratch
from torch_xla._internal.data import host_copies
from torch_xla._internal.data.nested import map_instances, map_tensors

_FORMAT_KEY = "lazuli_serialization_version"
_VERSION = 1


class TensorReference:
    """Stands for the tensor in the file with the number `tid`."""

    def __init__(self, tid: int) -> None:
        self.tid = tid


def save(
    data: Any, path: str | os.PathLike[str], master_only: bool = True, global_master: bool = False
) -> None:
    """Writes nested data for `load`. An earlier save at `path` stays whole until this one is.

    Args:
        data: Any nesting of tensors and other objects.
        path: The main file. The tensors go in a folder beside it.
        master_only: Write on the master replica only. Every replica must still call this.
        global_master: The master is the first replica of all, rather than of each host.
    """
    _XLAC.flush()
    if master_only and not xm.is_master_ordinal(local=not global_master):
        return
    parent = _folder_of(path)
    parent.mkdir(exist_ok=True)
    with scratch.claim(parent, "save_") as claimed:
        # Another process's save may be under way, and end after this one.
        saves = [each for each in parent.glob("save_*") if not each.suffix]
        earlier = [each for each in saves if not scratch.is_claimed(parent, each.name)]
        # Each save has a subfolder of its own, so that replacing the main file switches everything at once.
        folder = claimed.with_suffix("")
        folder.mkdir()
        try:
            references = _write_tensors(data, folder)
            host_copies.save({_FORMAT_KEY: _VERSION, "folder": folder.name, "data": references}, path)
        except Exception:
            shutil.rmtree(folder)
            raise
    for entry in earlier:
        shutil.rmtree(entry, ignore_errors=True)
    for entry in parent.glob("tensor_*.pt"):
        entry.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """Returns what `save` wrote, with its tensors on the CPU.

    As with `torch.load`, classes of your own must first be allowed by `torch.serialization.add_safe_globals`.
    """
    with torch.serialization.safe_globals([TensorReference]):
        data = torch.load(os.path.expanduser(path), map_location="cpu")
    folder = _folder_of(path)
    if isinstance(data, dict) and _FORMAT_KEY in data:
        if data[_FORMAT_KEY] > _VERSION:
            raise ValueError(
                f"{path} has version {data[_FORMAT_KEY]} of its format, and needs a newer release"
            )
        folder, data = folder / Path(data["folder"]).name, data["data"]
    return map_instances(data, TensorReference, lambda found: torch.load(_file_of(found, folder), "cpu"))


def _folder_of(path: str | os.PathLike[str]) -> Path:
    return Path(f"{os.path.expanduser(path)}.tensors")


def _file_of(reference: TensorReference, folder: Path) -> Path:
    return folder / f"tensor_{reference.tid:d}.pt"


def _write_tensors(data: Any, folder: Path) -> Any:
    references: dict[object, TensorReference] = {}

    def write(tensor: torch.Tensor) -> Any:
        if tensor.device.type != "xla":
            return tensor
        key = host_copies.view_key(tensor), type(tensor), tensor.requires_grad
        if key not in references:
            references[key] = TensorReference(len(references))
            host_copies.save(host_copies.to_cpu(tensor), _file_of(references[key], folder))
        return references[key]

    return map_tensors(data, write)
