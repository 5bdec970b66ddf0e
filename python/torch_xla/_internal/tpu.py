"""Answers the libraries that look for TPUs. Nothing here starts the runtime or contacts anything.

`LAZULI_EMULATE_TPU=N` makes N CPU devices pass for TPU cores. Only the answers change: the programs are the CPU's.
"""

import os
import re
import sys

from torch_xla._internal.base import settings
from torch_xla._internal.plugins import registry, tpu, tpu_slice
from torch_xla._internal.replicas import world


def backend_type() -> str:
    """The type of device that the runtime has, or would start with."""
    return registry.chosen_type().split("_")[0]


def device_type() -> str:
    """The type that users are told."""
    return "TPU" if emulated_cores() else backend_type()


def emulated_cores() -> int:
    """The number of TPU cores that the CPU stands in for, or 0. The first answer above 0 comes with a notice."""
    cores = settings.integer("LAZULI_EMULATE_TPU")
    if cores == 0:
        return 0
    if backend_type() not in ("CPU", "TPU"):
        raise RuntimeError(f"LAZULI_EMULATE_TPU runs on the CPU, but the type of device is {backend_type()}")
    # In the environment, so that the ranks of a job do not each repeat the notice.
    if not settings.flag("LAZULI_EMULATION_NOTICED") and world.place().local_rank == 0:
        os.environ["LAZULI_EMULATION_NOTICED"] = "1"
        print(
            f"Lazuli is emulating a TPU on the CPU (LAZULI_EMULATE_TPU={cores}).", file=sys.stderr, flush=True
        )
    return cores


def num_available_devices() -> int:
    """Returns the number of TPU devices on this host, which is the number of ranks that a launch starts.

    There are none if another type of device was chosen.
    """
    if (cores := emulated_cores()) or backend_type() != "TPU":
        return cores
    # A rank sees only its own chip.
    return world.place().local_size if world.place().size > 1 else len(tpu.visible_chips())


def get_tpu_env() -> dict[str, str]:
    """Describes the accelerator. Only a real TPU has a real one's name, so no tool quotes the wrong peak speed.

    Raises:
        OSError: If the device is the CPU, and no TPU is emulated.
    """
    if cores := emulated_cores():
        return _description("emulated", f"emulated-{cores}", world.place().host)
    if (device_type := backend_type()) == "CPU":
        raise OSError("there is no TPU to describe; LAZULI_EMULATE_TPU=8 emulates one")
    if device_type != "TPU":  # Lightning asks about every xla device.
        return _description(device_type, device_type, world.place().host)
    accelerator = os.environ.get("TPU_ACCELERATOR_TYPE") or tpu.generation() or device_type
    return _description(accelerator.partition("-")[0], accelerator, tpu_slice.host_index())


def num_available_chips() -> int:
    """Returns the number of TPU chips on this host, whichever type of device was chosen."""
    return emulated_cores() or tpu.chip_count()


def num_tpu_workers() -> int:
    """Returns the number of hosts in this host's slice."""
    own = world.place()
    return max(len(tpu_slice.host_names()), own.size // own.local_size // tpu_slice.slice_count(), 1)


def get_tpu_type() -> str:
    """Returns the generation, such as `"v6e"`. It raises like `get_tpu_env`."""
    return get_tpu_env()["TYPE"].lower()


def version() -> int:
    """Returns the generation's number.

    Raises:
        OSError: If the device is no real TPU, or is a v2 or a v3 and `TPU_ACCELERATOR_TYPE` does not say which.
    """
    if not (match := re.fullmatch(r"(?:v|tpu)(\d+)\w*", name := get_tpu_type())):
        raise OSError(f"cannot tell a TPU's version from its type, {name!r}")
    return int(match[1])


def _description(generation: str, accelerator: str, host: int) -> dict[str, str]:
    return {"TYPE": generation.upper(), "ACCELERATOR_TYPE": accelerator, "WORKER_ID": str(host)}
