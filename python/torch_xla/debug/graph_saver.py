"""Writes the work that is pending behind tensors to files."""

import collections
import os
import threading
from collections.abc import Iterable
from pathlib import Path

import torch

from torch_xla import _XLAC
from torch_xla._internal.base import file_names, settings

_saved: collections.Counter[tuple[int, str]] = collections.Counter()


def save_tensors_graph(save_dir: str | os.PathLike[str], name: str, tensors: Iterable[torch.Tensor]) -> Path:
    """Writes the graph to `save_dir/NAME-THREAD-NUMBER.FORMAT`, and returns that path. Runs nothing.

    The variable `SAVE_GRAPH_FMT` chooses the format: `text`, which is the default, `hlo` or `stablehlo`.
    """
    printers = {
        "text": _XLAC._get_xla_tensors_text,
        "hlo": _XLAC._get_xla_tensors_hlo,
        "stablehlo": _XLAC.stablehlo_of,
    }
    form = settings.choice("SAVE_GRAPH_FMT")
    text = printers[form]([tensors] if isinstance(tensors, torch.Tensor) else list(tensors))
    thread = threading.get_native_id()  # Unlike Python's own id, it also differs between ranks.
    path = Path(
        os.path.expanduser(save_dir), f"{file_names.encode(name)}-{thread}-{_saved[thread, name]}.{form}"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    _saved[thread, name] += 1
    return path
