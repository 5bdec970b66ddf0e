"""XLA's CUDA plugin as a compiler alone, which needs no GPU and no driver."""

import math
from collections.abc import Mapping, Sequence

from torch_xla import _XLAC
from torch_xla._internal.planning.cuda.models import GPUS_PER_HOST, Gpu
from torch_xla._internal.plugins import cuda

_WITHOUT_A_DEVICE = {
    # These matmuls are tuned on the device. Without one they get arbitrary tiles, and scratch space to match.
    "xla_gpu_enable_triton_gemm": False,
    # CUB asks the device how much scratch space its sort needs.
    "xla_gpu_enable_cub_radix_sort": False,
}


class Compiler:
    def __init__(self, gpu: Gpu, devices: int = 1) -> None:
        library, self._toolkit = cuda.installed_library(), cuda.installed_toolkit()
        if not library or not self._toolkit:
            raise RuntimeError(
                "planning for a GPU needs XLA's CUDA compiler, which the extra 'plan' brings; run: "
                "pip install '.[plan]' in Lazuli's source folder, or pip install jax-cuda13-pjrt nvidia-cuda-nvcc"
            )
        slices_hosts_devices = f"1x{math.ceil(devices / GPUS_PER_HOST)}x{min(devices, GPUS_PER_HOST)}"
        self._topology = _XLAC.Topology(
            library, {"target_config": gpu.target_config(), "topology": slices_hosts_devices}, "cuda"
        )

    def compile(
        self,
        stablehlo: str,
        *,
        replicas: int = 1,
        partitions: int = 1,
        open_results: Sequence[bool] = (),
        options: Mapping[str, bool | int | str] | None = None,
    ) -> _XLAC.Compiled:
        """`open_results` says of each result whether the partitioner chooses its sharding."""
        flags = {"xla_gpu_cuda_data_dir": self._toolkit, **_WITHOUT_A_DEVICE, **(options or {})}
        return self._topology.compile(stablehlo, flags, replicas, partitions, open_results)
