"""The processor, which decides the kernels that run."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_xla import _XLAC


def rows() -> Iterator[tuple[str, str]]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    name = model[1] if model else platform.machine()
    cores, instructions = _XLAC.usable_cores(), torch.backends.cpu.get_cpu_capability()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    yield "CPU", f"{name}, {cores} usable cores, {instructions}, {memory:.1f} GiB"
