"""Builds Lazuli for the Python that runs this, with CMake and Ninja alone. It installs nothing, and uses no network."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from importlib.metadata import version
from pathlib import Path

from hardware import ROOT
from hardware.processes import end_with_its_children


class BuildError(Exception):
    pass


def build(folder: Path, deadline: float) -> Path:
    """Returns a folder for `PYTHONPATH`. At the deadline it raises `TimeoutError`, and the next call goes on."""
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    cmake, ninja = (shutil.which(name, path=search_path) or "" for name in ("cmake", "ninja"))
    found = {"cmake": cmake, "ninja": ninja}
    found |= {name: bool(importlib.util.find_spec(name)) * name for name in ("torch", "jaxlib", "numpy")}
    if missing := [name for name, place in found.items() if not place]:
        raise BuildError(f"{sys.executable} lacks {', '.join(missing)}. See docs/hardware-check.md.")

    # CMake keeps what it found, so each Python and PyTorch has a build of its own.
    tree = folder / f"{sys.implementation.cache_tag}-torch-{version('torch')}"
    site, log = tree / "site", folder / "build.log"
    tree.mkdir(parents=True, exist_ok=True)
    definitions = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": ninja,
        "Python_EXECUTABLE": sys.executable,
    }
    arguments = [f"-D{name}={value}" for name, value in definitions.items()]
    arguments += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    print(f"Building, which takes a few minutes the first time. The log is {log}", flush=True)
    log.write_text("")
    _run([cmake, "-G", "Ninja", "-S", ROOT, "-B", tree, *arguments], log, deadline)
    _run([cmake, "--build", tree, "--target", "_XLAC"], log, deadline)
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(
        ROOT / "python", site, ignore=shutil.ignore_patterns("*.so", "__pycache__", "_build_info.py")
    )
    _run([cmake, "--install", tree, "--prefix", site], log, deadline)
    return site


def _run(command: list[str | Path], log: Path, deadline: float) -> None:
    with log.open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, process_group=0)
    try:
        status = process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    finally:
        end_with_its_children(process)
    if status != 0:
        raise BuildError(
            f"{log.read_text(errors='replace')[-4000:]}\nThe build failed. The whole log is {log}"
        )
