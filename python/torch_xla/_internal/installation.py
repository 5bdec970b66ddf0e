"""All that importing `torch_xla` changes in the process."""

import atexit
import importlib.util
from pathlib import Path

import torch

from torch_xla import _XLAC
from torch_xla._internal import (
    backward,
    decompositions,
    device_module,
    hub_kernels,
    optimizers,
    pickling,
    seeding,
    sharding_calls,
    storages,
)
from torch_xla._internal.profiling import torch_profiler


def install() -> None:
    _XLAC.register_plugin("CPU", _cpu_plugin_path(), "xla-cpu-pjrt==0.0.1")
    _XLAC.set_decompositions(decompositions.find)
    torch._register_device_module("xla", device_module)
    # `torch.library.register_autocast` looks the key up by this name.
    torch._C.DispatchKey.AutocastXLA = torch._C._parse_dispatch_key("AutocastXLA")  # type: ignore[attr-defined]
    backward.install()
    hub_kernels.install()
    optimizers.install()
    pickling.install()
    seeding.install()
    sharding_calls.install()
    storages.install()
    torch_profiler.install()
    atexit.register(_XLAC.prepare_for_exit)


def _cpu_plugin_path() -> str:
    """Empty if the plugin is not installed. Its package is not imported, since that would look for JAX."""
    plugins = importlib.util.find_spec("xla_plugins")
    for folder in (plugins and plugins.submodule_search_locations) or ():
        if (library := Path(folder, "xla_cpu_pjrt", "xla_cpu_pjrt.so")).exists():
            return str(library)
    return ""
