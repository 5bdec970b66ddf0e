"""libtpu. It contacts Google's metadata host as it starts, so it is loaded only beside a TPU."""

import contextlib
import os
from pathlib import Path

from torch_xla._build_info import VERSION
from torch_xla._internal.plugins.base import ClientOption, DevicePlugin, not_installed, packaged_file
from torch_xla._internal.replicas import world

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# From v2 to 7x. Google's network cards and disks have other numbers.
_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_HOST_SHAPES = {1: "1,1,1", 4: "2,2,1", 8: "4,2,1"}
_FIRST_PORT = 8476
_STAND_IN = "LAZULI_EMULATE_TPU=8 lets the CPU stand in for one"


def chip_count() -> int:
    count = 0
    for device in PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
            count += vendor == _GOOGLE and model in _CHIPS
    return count


def refuse_without_hardware(device_type: str, library: str) -> None:
    """Whichever setting led to the library."""
    names = (Path(library).name, Path(os.path.realpath(library)).name)
    if (device_type == "TPU" or any(name.startswith("libtpu") for name in names)) and chip_count() == 0:
        raise RuntimeError(f"this machine has no TPU, so {library} was not loaded; {_STAND_IN}")


class TpuPlugin(DevicePlugin):
    def library_path(self) -> str:
        if library := os.environ.get("TPU_LIBRARY_PATH") or packaged_file("libtpu", "libtpu.so"):
            return library
        raise not_installed("TPU", f"libtpu (without a TPU, {_STAND_IN})")

    def client_create_options(self) -> dict[str, ClientOption]:
        return {"ml_framework_name": "Lazuli", "ml_framework_version": VERSION}

    def physical_chip_count(self) -> int:
        return max(1, chip_count())

    def configure_single_process(self) -> None:
        _set_defaults(TPU_VISIBLE_CHIPS=0, TPU_CHIPS_PER_PROCESS_BOUNDS="1,1,1", TPU_PROCESS_BOUNDS="1,1,1")

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        """libtpu's processes meet on ports of their own, and each must be told the shape of the slice."""
        place = world.place()
        hosts = ["localhost"]
        if place.size > local_world_size:
            hosts = _required("TPU_WORKER_HOSTNAMES").split(",")
        ports = range(_FIRST_PORT, _FIRST_PORT + local_world_size)
        host = int(os.environ.get("TPU_WORKER_ID") or place.host) if len(hosts) > 1 else 0
        _set_defaults(
            TPU_VISIBLE_CHIPS=local_rank,
            TPU_CHIPS_PER_PROCESS_BOUNDS="1,1,1",
            TPU_PROCESS_BOUNDS=os.environ.get("TPU_PROCESS_BOUNDS")
            or _slice_shape(len(hosts), local_world_size),
            TPU_PROCESS_ADDRESSES=",".join(f"{name}:{port}" for name in hosts for port in ports),
            TPU_PROCESS_PORT=ports[local_rank],
            CLOUD_TPU_TASK_ID=host * local_world_size + local_rank,
        )


def _slice_shape(hosts: int, chips_per_host: int) -> str:
    if hosts == 1:
        return _HOST_SHAPES.get(chips_per_host) or _required("TPU_PROCESS_BOUNDS")
    shapes = (_required(name).split(",") for name in ("TPU_HOST_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"))
    return ",".join(str(int(outer) * int(inner)) for outer, inner in zip(*shapes, strict=True))


def _required(variable: str) -> str:
    if value := os.environ.get(variable):
        return value
    raise RuntimeError(f"{world.place().size} ranks on TPUs need {variable}, which is not set")


def _set_defaults(**variables: object) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, str(value))
