"""Which plugin the tests run on: ours for the CPU, unless TEST_DEVICE names another type of device.

`TEST_DEVICE=VENDOR` with no PJRT_LIBRARY_PATH loads the CPU plugin by its path, as an unknown vendor's.
"""

import importlib.metadata
import json
import os

DEVICE = os.environ.get("TEST_DEVICE") or "CPU"
CPU_LIBRARY = "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"
_GIVEN = {name: os.environ.get(name) for name in ("PJRT_LIBRARY_PATH", "LAZULI_CLIENT_OPTIONS")}


def cpu_library():
    return str(importlib.metadata.distribution("xla-cpu-pjrt").locate_file(CPU_LIBRARY))


def settings(device_count):
    """The variables that choose another plugin. Only the CPU's can make as many devices as a test asks for."""
    if DEVICE == "CPU":
        return {}
    chosen = {"PJRT_DEVICE": DEVICE} | {name: value for name, value in _GIVEN.items() if value}
    if DEVICE == "VENDOR" and chosen.setdefault("PJRT_LIBRARY_PATH", cpu_library()) == cpu_library():
        chosen["LAZULI_CLIENT_OPTIONS"] = json.dumps({"cpu_device_count": int(device_count)})
    if DEVICE == "CUDA":
        chosen["PJRT_ALLOCATOR_PREALLOCATE"] = "false"  # Many processes share the GPU.
    return chosen


def prepare_rank(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts and talks over loopback."""
    if DEVICE == "CUDA":
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
