"""Finds the PyTorch that Lazuli is being installed beside. As a script, it prints what CMake needs of it."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

OLDEST, NEWEST = (2, 11), (2, 16)
# For an environment that has none.
DEFAULT = "2.13.0"

# It imports nothing of PyTorch, which may be slow, or built for libraries that this machine lacks.
_DESCRIBE = """
import importlib.metadata, importlib.util, json, sys
for package in importlib.metadata.distributions(name="torch"):
    if spec := importlib.util.find_spec("torch"):
        print(json.dumps([package.version, spec.submodule_search_locations[0], sys.prefix]))
    break
"""


class Torch(NamedTuple):
    version: str
    folder: str
    prefix: str

    def headers(self) -> Path:
        # conda keeps them with the environment's others.
        for folder in Path(self.folder, "include"), Path(self.prefix, "include"):
            if (folder / "ATen/core/Tensor.h").exists():
                return folder
        raise Refusal(f"the torch {self.version} in {self.folder} came without its C++ headers")


class Refusal(SystemExit):
    """Ends the build with one sentence, and no traceback."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Lazuli cannot be built, because {reason}.")


def minor_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def package_version(torch_version: str) -> str:
    major, minor = minor_of(torch_version)
    return f"{major}.{minor}.0+lazuli"


def _seen_by(python: str, *options: str) -> Torch | None:
    done = subprocess.run([python, *options, "-c", _DESCRIBE], capture_output=True, text=True, cwd="/")
    lines = done.stdout.splitlines()
    return Torch(*json.loads(lines[-1])) if done.returncode == 0 and lines and lines[-1][:1] == "[" else None


def _next_python_on_path() -> str | None:
    own = Path(sysconfig.get_path("scripts")).resolve()
    others = [folder for folder in os.get_exec_path() if Path(folder).resolve() != own]
    return shutil.which("python3", path=os.pathsep.join(others))


def _is_hidden_by_pip() -> bool:
    """pip builds with the environment's own Python, and takes its packages off the path by way of PYTHONPATH."""
    return "PYTHONNOUSERSITE" in os.environ and sysconfig.get_path("purelib") not in sys.path


def users_own() -> Torch | None:
    """None only where it is certain that the user has no PyTorch."""
    if _is_hidden_by_pip():
        found = _seen_by(sys.executable, "-E")
    else:
        # Other installers build in a new environment, which they put on the PATH before the active one.
        active = _next_python_on_path()
        found = _seen_by(sys.executable) or (_seen_by(active) if active else None)
        if found is None:
            raise Refusal(
                "it sees no PyTorch: install torch first, and activate its environment or pass --no-build-isolation"
            )
    if found is not None:
        if not OLDEST <= minor_of(found.version) <= NEWEST:
            supported = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
            raise Refusal(f"it supports torch {supported}, and {found.prefix} has torch {found.version}")
        found.headers()
    return found


def _for_cmake(folder: str, version: str) -> dict[str, str]:
    torch = (
        Torch(version, folder, sys.prefix) if folder and version else users_own() or _seen_by(sys.executable)
    )
    if torch is None:
        raise Refusal(f"{sys.executable} has no PyTorch")
    torch = torch._replace(folder=folder or torch.folder, version=version or torch.version)
    return torch._asdict() | {"headers": str(torch.headers()), "lazuli": package_version(torch.version)}


if __name__ == "__main__":
    print(json.dumps(_for_cmake(*sys.argv[1:])))
