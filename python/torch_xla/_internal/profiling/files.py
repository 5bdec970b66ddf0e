"""Puts a profile where TensorBoard looks for one."""

import gzip
import os
import re
import socket
import time
from pathlib import Path

from torch_xla._internal.profiling import chrome, xplane
from torch_xla._internal.profiling.timeline import Profile
from torch_xla._internal.replicas import world


def prepare(log_dir: str | os.PathLike[str]) -> Path:
    """So that a bad folder raises before the work is profiled, and a later `chdir` does not move it."""
    if re.match(r"\w+://", os.fspath(log_dir)):
        raise ValueError(f"a profile can only be written to a local folder, but got {log_dir}")
    folder = Path(os.path.expanduser(log_dir), "plugins", "profile").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write a profile to {folder}")
    return folder


def save(profile: Profile, folder: Path) -> Path:
    """Returns the file for Perfetto. Replaces no file."""
    tracks, host = profile.tracks(), socket.gethostname()
    origin = min((track.spans[0].start for track in tracks), default=0)
    run = folder / time.strftime("%Y_%m_%d_%H_%M_%S")
    run.mkdir(parents=True, exist_ok=True)
    stem = _claim(run, f"{host}_rank{world.place().rank}")
    # Messages that follow one another are read as one.
    (run / f"{stem}.xplane.pb").write_bytes(b"".join([xplane.encode(tracks, origin, host), *profile.xspaces]))
    path = run / f"{stem}.trace.json.gz"
    with gzip.open(path, "wb", compresslevel=3) as file:
        chrome.write(file, tracks, origin, profile.dropped)  # type: ignore[arg-type]
    return path


def _claim(run: Path, name: str) -> str:
    stem, number = name, 1
    while True:
        try:
            (run / f"{stem}.xplane.pb").touch(exist_ok=False)
            return stem
        except FileExistsError:
            number += 1
            stem = f"{name}_{number}"
