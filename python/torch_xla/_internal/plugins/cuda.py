"""XLA's plugin for NVIDIA GPUs, as JAX or OpenXLA builds it."""

import ctypes
import os
from pathlib import Path

import torch

from torch_xla import _XLAC
from torch_xla._internal.base import settings
from torch_xla._internal.plugins.base import (
    ClientOption,
    DevicePlugin,
    not_installed,
    packaged_file,
    with_default_flag,
)
from torch_xla._internal.replicas import rank_main, world

DEVICE_FILES = Path("/dev")


# By the major version of CUDA: where the plugins are, and the toolkit's folder with the math library.
_LIBRARIES = {
    13: [
        ("jax_plugins", "xla_cuda13/xla_cuda_plugin.so"),
        ("xla_plugins", "xla_cuda13_pjrt/xla_gpu_pjrt.so"),
    ],
    12: [("jax_plugins", "xla_cuda12/xla_cuda_plugin.so")],
}
_NVVM = {13: "cu13/nvvm", 12: "cuda_nvcc/nvvm"}


def torch_cuda_major() -> int:
    """13 for a build of PyTorch without CUDA, which any plugin may stand beside."""
    return int((torch.version.cuda or "13").partition(".")[0])


def extra_to_install() -> str:
    """Another major version's cuDNN and NCCL would overwrite PyTorch's, whose files have the same names."""
    return "cuda12" if torch_cuda_major() == 12 else "cuda"


def installed_plugin() -> tuple[str, int]:
    """The library and its major version of CUDA, which is PyTorch's if there is a choice. Empty if there is none."""
    majors = sorted(_LIBRARIES, key=lambda major: major != torch_cuda_major())
    found = ((packaged_file(*place), major) for major in majors for place in _LIBRARIES[major])
    return next((each for each in found if each[0]), ("", majors[0]))


def installed_library() -> str:
    return installed_plugin()[0]


def installed_toolkit() -> str:
    """The folder with the assembler and the math library that XLA compiles with. Empty if there is none."""
    nvvm = packaged_file("nvidia", _NVVM[installed_plugin()[1]])
    return nvvm and str(Path(nvvm).parent)


def has_visible_gpu() -> bool:
    """Without loading the driver."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(DEVICE_FILES.glob("nvidia[0-9]*"))


def _xla_flags() -> str:
    """XLA takes a value that starts with no dash for the name of a file of flags."""
    given = settings.text("XLA_FLAGS") or ""
    is_file = given.strip() and not given.lstrip().startswith("-")
    return Path(given).read_text(encoding="utf-8-sig").strip() if is_file else given


class CudaPlugin(DevicePlugin):
    def library_path(self) -> str:
        library = installed_library()
        if not library:
            package = f"jax-cuda{installed_plugin()[1]}-pjrt"
            raise not_installed(
                "CUDA", f"'.[{extra_to_install()}]' in Lazuli's source folder, which brings {package}"
            )
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise RuntimeError(
                f"PJRT_DEVICE is CUDA, but this machine has no NVIDIA driver: {error}"
            ) from None
        return library

    def client_create_options(self) -> dict[str, ClientOption | None]:
        options: dict[str, ClientOption | None] = {
            "allocator": "cuda_async" if settings.flag("PJRT_ALLOCATOR_CUDA_ASYNC") else None,
            "preallocate": settings.flag("PJRT_ALLOCATOR_PREALLOCATE"),
            "memory_fraction": settings.number("PJRT_ALLOCATOR_FRACTION")
            if settings.is_set("PJRT_ALLOCATOR_FRACTION")
            else None,
        }
        place = world.place()
        if place.size > 1:
            options |= {"node_id": place.rank, "num_nodes": place.size, "visible_devices": self._own_gpus()}
        return options

    def _own_gpus(self) -> list[int]:
        """A replica has one, and the processes of a mesh share out all of their host's."""
        place, visible = world.place(), self.physical_chip_count()
        if visible == 1:  # A scheduler may show each rank only its own.
            return [0]
        count = (
            max(1, visible // place.local_size) if _XLAC.is_spmd() and rank_main.current_job is None else 1
        )
        return list(range(place.local_rank * count, (place.local_rank + 1) * count))

    def compile_options(self) -> dict[str, bool | int | str]:
        options: dict[str, bool | int | str] = {}
        if toolkit := installed_toolkit():
            options["xla_gpu_cuda_data_dir"] = toolkit
        if world.place().size > 1:
            # Ranks that share the tuning of kernels wait for each other, and they need not compile the same programs.
            options["xla_gpu_shard_autotuning"] = False
        return options

    def compile_variables(self) -> list[str]:
        return ["NVIDIA_TF32_OVERRIDE", "TF_CUDNN_DETERMINISTIC", "TF_DETERMINISTIC_OPS"]

    def requires_xla_coordinator(self) -> bool:
        return world.place().size > 1

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        # To split a communicator takes all of its ranks, and those outside a subgroup never run its collectives.
        # XLA reads this one from the environment alone.
        os.environ["XLA_FLAGS"] = with_default_flag(
            _xla_flags(), "xla_gpu_enable_nccl_comm_splitting", "false"
        )

    def physical_chip_count(self) -> int:
        # This obeys CUDA_VISIBLE_DEVICES, works in a CPU build of PyTorch, and leaves the process able to fork.
        return max(1, torch.cuda._device_count_nvml())
