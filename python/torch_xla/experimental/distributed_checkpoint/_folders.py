"""A manager's checkpoints in storage: a folder for each step, which counts once its marker has been written.

Nothing is renamed, since an object store cannot do that in one step.
"""

import contextlib
import json
import os
import re
import socket
import time
from typing import NamedTuple

import fsspec

from torch_xla._internal.base import scratch

_VERSION = 1
_MARKER = ".complete.json"
# torch_xla's own manager also writes its marker last.
_FOREIGN_MARKER = ".manager_metadata"
# Says who is writing or removing a folder. An object store has no locks.
_UNFINISHED = ".unfinished.json"
_SPARE = ".spare"
_NAME = re.compile(rf"-?[0-9]+(?:{re.escape(_SPARE)})?")


class Checkpoint(NamedTuple):
    """Later saves have a higher `order`."""

    order: int
    step: int
    name: str


class Folders:
    def __init__(self, url: str) -> None:
        self._url = url
        self._files, self._root = fsspec.core.url_to_fs(url)
        self._files.makedirs(self._root, exist_ok=True)

    def url(self, name: str) -> str:
        return os.path.join(self._url, name)

    def complete(self) -> dict[int, Checkpoint]:
        """By step, the oldest first."""
        found = [
            Checkpoint(order, int(name.removesuffix(_SPARE)), name)
            for name in self._names()
            if (order := self._order(name)) is not None
        ]
        newest = {checkpoint.step: checkpoint for checkpoint in sorted(found)}
        return {checkpoint.step: checkpoint for checkpoint in sorted(newest.values())}

    def _names(self) -> list[str]:
        self._files.invalidate_cache()
        names = (path.rstrip("/").rpartition("/")[2] for path in self._files.ls(self._root, detail=False))
        return list(filter(_NAME.fullmatch, names))

    def _order(self, name: str) -> int | None:
        try:
            marker = json.loads(self._files.cat_file(f"{self._root}/{name}/{_MARKER}"))
        except (
            FileNotFoundError,
            NotADirectoryError,
            ValueError,
        ):  # The last is a marker that was cut short.
            return 0 if self._files.exists(f"{self._root}/{name}/{_FOREIGN_MARKER}") else None
        if not isinstance(marker, dict) or marker.get("version") != _VERSION:
            raise RuntimeError(
                f"the checkpoint {self.url(name)} is not of version {_VERSION}, which is all we read"
            )
        return int(marker["order"])

    def names_to_write(self, step: int) -> list[str]:
        """A step that is saved again goes into a spare folder first, so that one copy is always whole."""
        existing = self.complete().get(step)
        return [f"{step}{_SPARE}", str(step)] if existing and existing.name == str(step) else [str(step)]

    def begin(self, name: str) -> None:
        self.remove(name)
        self._files.makedirs(f"{self._root}/{name}", exist_ok=True)
        self._mark_unfinished(name)

    def _mark_unfinished(self, name: str) -> None:
        writer = {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
        self._files.pipe_file(f"{self._root}/{name}/{_UNFINISHED}", json.dumps(writer).encode())

    def remove_abandoned(self) -> None:
        """Removes what killed saves left."""
        for name in set(self._names()) - {each.name for each in self.complete().values()}:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
                writer = json.loads(self._files.cat_file(f"{self._root}/{name}/{_UNFINISHED}"))
                has_died = writer["host"] == socket.gethostname() and not os.path.exists(
                    f"/proc/{writer['pid']}"
                )
                if has_died or time.time() - writer["time"] > scratch.LONGEST_SAVE_SECONDS:
                    self.remove(name)

    def mark_complete(self, name: str) -> None:
        order = max((checkpoint.order for checkpoint in self.complete().values()), default=0) + 1
        marker = json.dumps({"version": _VERSION, "order": order})
        self._files.pipe_file(f"{self._root}/{name}/{_MARKER}", marker.encode())
        self._files.rm_file(f"{self._root}/{name}/{_UNFINISHED}")

    def remove(self, name: str) -> None:
        folder = f"{self._root}/{name}"
        for marker in (f"{folder}/{_FOREIGN_MARKER}", f"{folder}/{_MARKER}"):
            if self._files.exists(marker):
                self._mark_unfinished(name)
                self._files.rm_file(marker)
        if self._files.exists(folder):
            # `rm` would read the user's path as a pattern.
            for path in sorted(self._files.find(folder), key=lambda path: path.endswith(_UNFINISHED)):
                self._files.rm_file(path)
            with contextlib.suppress(OSError):  # An object store has no folders.
                self._files.rmdir(folder)

    def remove_spare(self, step: int) -> None:
        self.remove(f"{step}{_SPARE}")

    def keep_newest(self, count: int) -> None:
        for step in list(self.complete())[:-count]:
            self.remove(str(step))
            self.remove_spare(step)
