"""All that importing `torch_xla` changes in the process."""

import atexit

import torch

from torch_xla import _XLAC
from torch_xla._internal import (
    backward,
    debugging,
    decompositions,
    device_module,
    grouped_products,
    higher_order,
    hub_kernels,
    legacy_calls,
    optimizers,
    pickling,
    seeding,
    sharding_calls,
    storages,
    unmarked_steps,
)
from torch_xla._internal.dynamo import adaptation
from torch_xla._internal.plugins import starting
from torch_xla._internal.profiling import torch_profiler


def install() -> None:
    starting.install()
    _XLAC.set_decompositions(decompositions.find)
    torch._register_device_module("xla", device_module)
    # `torch.library.register_autocast` looks the key up by this name.
    torch._C.DispatchKey.AutocastXLA = torch._C._parse_dispatch_key("AutocastXLA")  # type: ignore[attr-defined]
    adaptation.install()
    backward.install()
    debugging.install()
    higher_order.install()
    grouped_products.install()
    hub_kernels.install()
    legacy_calls.install()
    optimizers.install()
    pickling.install()
    seeding.install()
    sharding_calls.install()
    storages.install()
    torch_profiler.install()
    unmarked_steps.install()
    atexit.register(_XLAC.prepare_for_exit)
