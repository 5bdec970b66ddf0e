"""Finds where two runs of a model part ways: `save` tensors in each, and then `compare` the folders.

`python -m torch_xla.debug.model_comparator FOLDER FOLDER` does the latter.
"""

import argparse
import collections
import os
import re
import sys
import textwrap
from pathlib import Path

import torch

from torch_xla import runtime
from torch_xla._internal.base import file_names, settings
from torch_xla._internal.data import host_copies
from torch_xla._internal.diagnostics import locations

_Path = str | os.PathLike[str]

_save_dir: _Path | None = None
_saved: collections.Counter[tuple[int | None, str]] = collections.Counter()


def configure(save_dir: _Path | None) -> None:
    """Begins a run that saves to this folder. With `None`, the folder is `MODELCMP_SAVEDIR`, if that is set."""
    global _save_dir
    _save_dir = save_dir and os.path.expanduser(save_dir)
    _saved.clear()


def save(name: str | None, tensor: torch.Tensor, step: int | None = None) -> torch.Tensor:
    """Saves the tensor as `step-STEP/NAME.NUMBER`, and returns it. Does nothing if there is no folder.

    The number counts the tensors of that name and step. A name of `None` stands for the caller's file and line.
    Every rank reads the tensor, which ends the program that computes it, and each host's first rank writes.
    """
    if not (folder := _save_dir or settings.text("MODELCMP_SAVEDIR")):
        return tensor
    values = tensor.detach().to("cpu", copy=True)
    if runtime.local_ordinal() == 0:
        if name is None:
            _, _, file, line = locations.origin()
            name = f"{os.path.basename(file)}.l{line}"
        place = Path(folder, "" if step is None else file_names.encode(f"step-{step}"))
        place.mkdir(parents=True, exist_ok=True)
        host_copies.save(values, place / f"{file_names.encode(name)}.{_saved[step, name]}")
        _saved[step, name] += 1
    return tensor


def compare_tensors(
    tensor1: torch.Tensor,
    tensor2: torch.Tensor,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    max_diffs: int = 25,
) -> str:
    """Returns a line for each of the first `max_diffs` elements that are not `torch.isclose`. NaN equals only NaN."""
    if tensor1.shape != tensor2.shape:
        return f"Tensors have different shape: {list(tensor1.shape)} vs. {list(tensor2.shape)}\n"
    first, second = tensor1.detach().cpu(), tensor2.detach().cpu()
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    indices = (
        torch.isclose(first.to(wide), second.to(wide), rtol, atol, equal_nan=True).logical_not().nonzero()
    )
    lines = [
        f"{index}: {first[tuple(index)].item()} vs. {second[tuple(index)].item()}\n"
        for index in indices[:max_diffs].tolist()
    ]
    if len(indices) > max_diffs:
        lines.append(f"... {len(indices)} differences in all\n")
    return "".join(lines)


def tensor_file_compare(
    path1: _Path, path2: _Path, rtol: float = 1e-05, atol: float = 1e-08, max_diffs: int = 25
) -> str:
    """Like `compare_tensors` for two files that `save` wrote, with a heading if they differ."""
    if not (report := compare_tensors(_load(path1), _load(path2), rtol, atol, max_diffs)):
        return ""
    path = Path(path1)
    name, _, number = path.name.rpartition(".")
    step = (
        f" at step={path.parent.name.removeprefix('step-')}" if path.parent.name.startswith("step-") else ""
    )
    heading = f'Changes in saved tensor "{file_names.decode(name)}" with id={number}{step}\n'
    return heading + textwrap.indent(report, "  ")


def _load(path: _Path) -> torch.Tensor:
    with open(os.path.expanduser(path), "rb") as file:
        try:
            tensor = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(f"{path} is damaged, or is not a saved tensor") from error
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{path} holds a {type(tensor).__name__}, not a tensor")
    return tensor


def compare(
    save_dir1: _Path, save_dir2: _Path, rtol: float = 1e-05, atol: float = 1e-08, max_diffs: int = 25
) -> str:
    """Returns the differences between two runs' folders, step by step, or `""` if there are none."""
    save_dir1, save_dir2 = os.path.expanduser(save_dir1), os.path.expanduser(save_dir2)
    first, second = _saved_in(save_dir1), _saved_in(save_dir2)
    if not first and not second:
        raise ValueError(f"neither {save_dir1} nor {save_dir2} holds a saved tensor")
    report = []
    for path in sorted(first | second, key=_in_order_of_numbers):
        if path in first and path in second:
            report.append(tensor_file_compare(save_dir1 / path, save_dir2 / path, rtol, atol, max_diffs))
        else:
            report.append(f"Mismatch: {path} not in {save_dir2 if path in first else save_dir1}\n")
    return "".join(report)


def _saved_in(folder: _Path) -> set[Path]:
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"there is no folder {folder}")
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if re.search(r"\.\d+$", path.name)}


def _in_order_of_numbers(path: Path) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def _main() -> None:
    parser = argparse.ArgumentParser(description="Compares the tensors that two runs saved.")
    parser.add_argument("save_dir1")
    parser.add_argument("save_dir2")
    parser.add_argument("--rtol", type=float, default=1e-05)
    parser.add_argument("--atol", type=float, default=1e-08)
    parser.add_argument("--max_diffs", type=int, default=25)
    try:
        sys.exit(compare(**vars(parser.parse_args())) or None)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    _main()
