"""An exported model as a folder. docs/export.md describes the format."""

import dataclasses
import hashlib
import io
import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_xla._internal.base import file_names, scratch
from torch_xla._internal.export.bundle import (
    StableHLOFunc,
    StableHLOFunctionMeta,
    StableHLOJSONSerializer,
    StableHLOModelBundle,
    VariableSignature,
    stablehlo_obj_hook,
)

# An export has the earliest version that can hold it, so that earlier releases read all that they can.
_FIXED_SHAPES, _DYNAMIC_SHAPES = 1, 2
_MANIFEST = "manifest.json"
_PARTS = ("functions", "data", "constants")
_SAME_WIDTH = {1: torch.uint8, 2: torch.uint16}


def save(bundle: StableHLOModelBundle, folder: Path) -> None:
    """Replaces an earlier export there only once the new one is whole, and leaves other files alone."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / _MANIFEST).exists() and (taken := [part for part in _PARTS if (folder / part).exists()]):
        raise FileExistsError(
            f"{folder} has a {taken[0]!r} that is no part of an export; choose another folder"
        )
    with scratch.claim(folder) as partial:
        new, old = partial / "new", partial / "old"
        _write(bundle, new)
        old.mkdir()
        # This comes first, so that the next save knows the parts for an export's if this one is killed.
        os.replace(new / _MANIFEST, folder / _MANIFEST)
        for part in _PARTS:
            if (folder / part).exists():
                shutil.move(folder / part, old / part)
            os.replace(new / part, folder / part)


def _write(bundle: StableHLOModelBundle, folder: Path) -> None:
    for part in _PARTS:
        (folder / part).mkdir(parents=True)
    digests: dict[str, str] = {}

    def put(name: str, contents: bytes) -> None:
        (folder / name).write_bytes(contents)
        digests[name] = hashlib.sha256(contents).hexdigest()

    def put_tensor(name: str, tensor: torch.Tensor) -> dict[str, str]:
        put(name, _to_npy(tensor))
        return {"file": name, "dtype": VariableSignature.of(tensor).dtype}

    for function in bundle.stablehlo_funcs:
        stem = f"functions/{file_names.encode(function.meta.name)}"
        put(f"{stem}.mlir", function.text.encode())
        put(f"{stem}.meta", json.dumps(function.meta, cls=StableHLOJSONSerializer).encode())
        if function.template is not None:
            put(f"{stem}.template", function.template.encode())
    is_dynamic = any(function.meta.dynamic_shapes for function in bundle.stablehlo_funcs)
    manifest = {
        "format_version": _DYNAMIC_SHAPES if is_dynamic else _FIXED_SHAPES,
        "functions": [function.meta.name for function in bundle.stablehlo_funcs],
        "data": {
            name: put_tensor(f"data/{file_names.encode(name)}", x) for name, x in bundle.state_dict.items()
        },
        "constants": [put_tensor(f"constants/{i}", x) for i, x in enumerate(bundle.additional_constants)],
        "sha256": digests,
    }
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def _to_npy(tensor: torch.Tensor) -> bytes:
    """NumPy lacks some of the narrow floats, so those are stored as their bits."""
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.view(_SAME_WIDTH[tensor.element_size()])
    contents = io.BytesIO()
    np.save(contents, tensor.numpy(force=True), allow_pickle=False)
    return contents.getvalue()


class DamagedExportError(ValueError):
    """A file of an export is missing, or is not what was saved."""


def load(folder: Path) -> StableHLOModelBundle:
    path = folder / _MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a model that Lazuli exported: it has no {_MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
        if version in (_FIXED_SHAPES, _DYNAMIC_SHAPES):
            return _Reader(folder, manifest["sha256"]).bundle(manifest)
    except DamagedExportError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise DamagedExportError(f"{path} is damaged: {error!r}") from None
    raise ValueError(
        f"{path} has the format version {version}, and this Lazuli reads up to {_DYNAMIC_SHAPES}; upgrade it"
    )


@dataclasses.dataclass
class _Reader:
    folder: Path
    digests: dict[str, str]

    def bundle(self, manifest: dict[str, Any]) -> StableHLOModelBundle:
        return StableHLOModelBundle(
            {name: self.tensor(**entry) for name, entry in manifest["data"].items()},
            [self.tensor(**entry) for entry in manifest["constants"]],
            [self.function(f"functions/{file_names.encode(name)}") for name in manifest["functions"]],
        )

    def read(self, name: str, is_text: bool = False) -> bytes:
        path = self.folder / name
        if Path(name).is_absolute() or ".." in Path(name).parts or not path.is_file():
            raise DamagedExportError(f"{path} is missing from the export")
        contents = path.read_bytes()
        if is_text:  # Git or an editor may have changed these, and nothing else.
            contents = contents.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        if self.digests[name] not in (
            hashlib.sha256(each).hexdigest() for each in _endings(contents, is_text)
        ):
            raise DamagedExportError(f"{path} is damaged: it is not the file that was saved")
        return contents

    def tensor(self, file: str, dtype: str) -> torch.Tensor:
        stored = torch.from_numpy(np.load(io.BytesIO(self.read(file)), allow_pickle=False))
        return stored.view(VariableSignature([], dtype).type[1])

    def function(self, stem: str) -> StableHLOFunc:
        meta = json.loads(self.read(f"{stem}.meta", is_text=True), object_hook=stablehlo_obj_hook)
        if not isinstance(meta, StableHLOFunctionMeta):
            raise DamagedExportError(f"{self.folder / stem}.meta does not describe a function")
        template = self.read(f"{stem}.template", is_text=True).decode() if meta.dynamic_shapes else None
        return StableHLOFunc(meta, self.read(f"{stem}.mlir", is_text=True).decode(), template)


def _endings(contents: bytes, is_text: bool) -> list[bytes]:
    return [contents.rstrip(b"\n") + ending for ending in (b"", b"\n")] if is_text else [contents]
