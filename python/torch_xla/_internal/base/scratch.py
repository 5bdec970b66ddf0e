"""A file or a folder that a job needs only while it runs. The next job there removes what a killed one left.

Beside it lies a locked file, which the kernel frees when the process dies. Hosts that share a folder need not see
one another's locks, so the names tell the host, and what another host left must also be old.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

LONGEST_SAVE_SECONDS = 24 * 3600

# A large folder is listed only now and then, so that filling one does not take quadratic time.
_ENTRIES_FOR_EACH_CLAIM = 2000
_claims_until_listed: dict[Path, int] = {}


@contextlib.contextmanager
def claim(folder: Path, prefix: str = ".") -> Iterator[Path]:
    """Gives a new path in the folder, whose stem is the prefix and a token. What lies there afterwards is removed."""
    _remove_abandoned(folder, prefix)
    owner = os.getpid()
    while True:
        lock, path = _paths(folder, prefix + _host() + secrets.token_hex(8))
        with lock.open("xb") as file:
            try:
                with contextlib.suppress(OSError):  # Where there are no locks, no later job gets one either.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if lock.exists():  # Until it was locked, it looked abandoned.
                    yield path
                    return
            finally:
                if os.getpid() == owner:  # A forked child may unwind this too.
                    remove(path)


def remove(path: Path) -> None:
    """Removes what lies at a path that `claim` gave, and its lock."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
    path.with_suffix(".lock").unlink(missing_ok=True)


def is_claimed(folder: Path, stem: str) -> bool:
    """Whether that claim's job may still be running, as of the last `claim` in the folder."""
    return _paths(folder, stem)[0].exists()


def _paths(folder: Path, stem: str) -> tuple[Path, Path]:
    return folder / f"{stem}.lock", folder / f"{stem}.partial"


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _remove_abandoned(folder: Path, prefix: str) -> None:
    pattern = re.compile(rf"({re.escape(prefix)}([0-9a-f]{{8}})?[0-9a-f]{{16}})\.(?:lock|partial)")
    matches = filter(None, map(pattern.fullmatch, _names_if_due(folder)))
    for stem, host in {match.groups() for match in matches}:
        lock, path = _paths(folder, stem)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            with contextlib.suppress(FileNotFoundError):
                descriptor = os.open(lock, os.O_RDONLY | os.O_NONBLOCK)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            written = (path if path.exists() else lock).stat().st_mtime
            if host == _host() or time.time() - written > LONGEST_SAVE_SECONDS:
                remove(path)


def _names_if_due(folder: Path) -> list[str]:
    names: list[str] = []
    if (claims := _claims_until_listed.pop(folder, 0) - 1) < 0:
        with contextlib.suppress(PermissionError):  # A folder may take files that it does not show.
            names = os.listdir(folder)
        claims = len(names) // _ENTRIES_FOR_EACH_CLAIM
    if claims:
        _claims_until_listed[folder] = claims
    return names
