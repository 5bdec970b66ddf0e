"""What happens when the settings name no type of device. `registry.chosen_type` makes the choice."""

import functools
import sys

from torch_xla._internal.plugins import cuda, registry, tpu
from torch_xla._internal.replicas import world


def give_way(device_type: str, reason: str) -> None:
    """Makes the CPU the default, after this type did not start."""
    registry.failed_defaults.add(device_type)
    _say(f"Lazuli runs on the CPU, because the {device_type} did not start: {reason}")


def mention_idle_accelerator() -> None:
    """For when the CPU is about to start."""
    if registry.failed_defaults or world.place().local_rank != 0:
        return
    if tpu.chip_count() > 0:
        _say("Lazuli runs on the CPU. To use this machine's TPU, run: pip install libtpu")
    elif cuda.has_visible_gpu():
        _say(
            "Lazuli runs on the CPU. To use this machine's GPU, "
            f"install its `{cuda.extra_to_install()}` extra and set PJRT_DEVICE=CUDA."
        )


@functools.cache
def _say(notice: str) -> None:
    """Once."""
    print(f"{notice} (PJRT_DEVICE=CPU hides this line.)", file=sys.stderr, flush=True)
