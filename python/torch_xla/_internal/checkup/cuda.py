"""NVIDIA's GPUs and driver, against what the installed plugin needs."""

import ctypes
import subprocess
from collections.abc import Iterator

from torch_xla._internal.checkup import packages
from torch_xla._internal.plugins import cuda

# By the plugin's major version of CUDA.
_OLDEST_DRIVER = {12: 525, 13: 580}
_OLDEST_CAPABILITY = {12: 5.2, 13: 7.5}
_QUERY = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv,noheader"]


def _cuda_of_driver() -> tuple[int, int] | None:
    """The newest version that the driver's library runs. With NVIDIA's compatibility package, its number misleads."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _gpus(major: int) -> Iterator[tuple[str, str]]:
    try:
        # A driver in a bad state can hang.
        done = subprocess.run(_QUERY, capture_output=True, text=True, errors="replace", timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        yield "GPU", f"unknown, since nvidia-smi did not run: {error}"
        return
    gpus = [line.rsplit(", ", 3) for line in done.stdout.splitlines() if line.count(", ") >= 3]
    if done.returncode != 0 or not gpus:
        yield "GPU", f"unknown, since nvidia-smi says: {done.stdout} {done.stderr}"
        return
    for index, (name, memory, capability, driver) in enumerate(gpus):
        facts = f"{name}, {memory}, compute capability {capability}, driver {driver}"
        is_old = capability.replace(".", "", 1).isdecimal() and float(capability) < _OLDEST_CAPABILITY[major]
        # The job may use only the others.
        problem = f" (WARNING: CUDA {major} needs {_OLDEST_CAPABILITY[major]})" if is_old else ""
        yield f"GPU {index}", facts + problem


def _driver(supported: tuple[int, int] | None, major: int) -> str:
    if supported is None:
        return "FAILED: libcuda.so.1 is missing; install the driver, or give the container the GPUs"
    facts = f"runs CUDA up to {supported[0]}.{supported[1]}"
    if supported[0] < major:
        return f"FAILED: it {facts}, and the plugin for CUDA {major} needs driver {_OLDEST_DRIVER[major]} or later"
    return facts


def rows() -> Iterator[tuple[str, str]]:
    supported = _cuda_of_driver()
    if supported is None and not cuda.has_visible_gpu():
        yield "NVIDIA GPU", "none"
        return
    library, major = cuda.installed_plugin()
    yield from _gpus(major)
    yield "NVIDIA driver", _driver(supported, major)
    if not library:
        yield (
            "CUDA plugin",
            f"FAILED: it is not installed; install Lazuli's `{cuda.extra_to_install()}` extra",
        )
    for name in "nvidia-cudnn", "nvidia-nccl":
        if packages.version_of(f"{name}-cu12") and packages.version_of(f"{name}-cu13"):
            yield name, "WARNING: its builds for CUDA 12 and 13 overwrite each other; keep only PyTorch's"
