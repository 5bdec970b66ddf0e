"""Lets Dynamo and its fake tensors follow code that names the device. Imports neither."""

from collections.abc import Callable

from torch._subclasses import fake_tensor

from torch_xla._internal.patching import wrap


def install() -> None:
    wrap(fake_tensor, "_is_indexed_device_type", _xla_too)


def _xla_too(is_indexed: Callable[[str], bool], device_type: str) -> bool:
    """Or `device="xla"` and `xla:0` would count as two devices."""
    return device_type == "xla" or is_indexed(device_type)
