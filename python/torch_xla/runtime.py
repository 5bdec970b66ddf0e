"""The runtime's device type, and this process's place among the replicas.

A process is one replica, however many devices it can use. Only the functions that count or describe devices start
the runtime.
"""

import os
import socket

from torch_xla import _XLAC
from torch_xla._internal import tpu
from torch_xla._internal.device.indices import DeviceLike, index_of
from torch_xla._internal.replicas import world


def set_device_type(pjrt_device: str) -> None:
    """Chooses the kind of device, as the variable `PJRT_DEVICE` does. Call it before the device is first used."""
    started = _XLAC.started_device_type()
    if started is not None and pjrt_device not in (started, device_type()):
        raise RuntimeError(
            f"cannot change the device type to {pjrt_device}: the runtime has started on {started}"
        )
    os.environ["PJRT_DEVICE"] = pjrt_device


def device_type() -> str:
    """Returns the kind of device, such as `"CPU"`. Under `LAZULI_EMULATE_TPU` it is `"TPU"`."""
    return tpu.device_type()


def using_pjrt() -> bool:
    """Returns true. Lightning up to 2.4 asks."""
    return True


def is_bf16_supported() -> bool:
    """Returns true: XLA computes in bfloat16 on every device, natively or through float32."""
    return True


def world_size() -> int:
    """Returns the number of replicas."""
    return world.place().size


def global_ordinal() -> int:
    """Returns this replica's rank among all."""
    return world.place().rank


def local_ordinal() -> int:
    """Returns this replica's rank on its host."""
    return world.place().local_rank


def process_count() -> int:
    """Returns the number of processes on all hosts."""
    return world_size()


def process_index() -> int:
    """Returns this process's rank among all."""
    return global_ordinal()


def local_process_count() -> int:
    """Returns the number of processes on this host."""
    return world.place().local_size


def host_index() -> int:
    """Returns this host's rank."""
    return world.place().host


def addressable_device_count() -> int:
    """Returns the number of devices that this process can use."""
    return _XLAC.device_count()


def local_device_count() -> int:
    """Returns the number of devices on this host."""
    return local_process_count() * addressable_device_count()


def global_device_count() -> int:
    """Returns the number of devices on all hosts."""
    return process_count() * addressable_device_count()


def addressable_runtime_device_count() -> int:
    """Returns the number of physical devices that this process can use."""
    return _XLAC.physical_device_count()


def global_runtime_device_count() -> int:
    """Returns the number of physical devices on all hosts."""
    return process_count() * addressable_runtime_device_count()


def runtime_device_attributes(device: DeviceLike) -> dict[str, object]:
    """Returns a device's `name`, such as `"CPU:0"`, its `kind`, and what its plugin adds, such as a TPU's `coords`.

    The name also identifies the device.
    """
    if isinstance(device, str):
        device = device.replace(f"{device_type()}:", "xla:")
    index = index_of(device)
    return {**_XLAC.device_attributes(index), "name": f"{device_type()}:{index}"}


def global_runtime_device_attributes() -> list[dict[str, object]]:
    """Returns `runtime_device_attributes` of every device. Of other ranks' devices it has the name and kind."""
    own = [runtime_device_attributes(index) for index in range(addressable_runtime_device_count())]
    first = process_index() * len(own)
    others = [{"kind": own[0]["kind"]}] * global_runtime_device_count()
    every = [*others[:first], *own, *others[first + len(own) :]]
    return [{**attributes, "name": f"{device_type()}:{index}"} for index, attributes in enumerate(every)]


def get_master_ip() -> str:
    """Returns the address of the first host."""
    return socket.gethostbyname(os.environ.get("MASTER_ADDR", "127.0.0.1"))


def use_spmd(auto: bool | None = False) -> None:
    """Makes `xla:0` stand for all of this process's devices, over which tensors can then be sharded.

    It lasts until the process ends. Tensors that are already on `xla:0` become replicated. It sets
    `XLA_USE_SPMD=1`, which other libraries read.

    Args:
        auto: Not supported: XLA's automatic sharding is no part of a PJRT plugin's interface.
    """
    if auto:
        raise NotImplementedError("use_spmd: auto=True is not supported; say how to shard with mark_sharding")
    if world.is_imagined():
        raise RuntimeError(
            "use_spmd: replicas are being planned; call it before plan, or give the command --spmd"
        )
    if process_count() > 1:
        raise NotImplementedError(
            f"SPMD runs in one process, over that process's devices, but this job has {process_count()}. Across "
            "processes or hosts it is not supported; on the CPU, start one process with CPU_NUM_DEVICES set"
        )
    _XLAC.use_spmd()
    _XLAC.set_default_device(0)
    os.environ["XLA_USE_SPMD"] = "1"


def is_spmd() -> bool:
    """Returns whether one program runs sharded over several devices."""
    return _XLAC.is_spmd()


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Keeps compiled programs in this directory, for later processes. Ranks may share it.

    The directory holds executable code, so only trusted users may be able to write to it.

    Args:
        path: It is made when the first program is stored.
        readonly: Use the programs that are there, and store none.
    """
    if not os.fspath(path):
        raise ValueError("initialize_cache: the path is empty")
    os.environ["XLA_PERSISTENT_CACHE_PATH"] = os.path.abspath(os.path.expanduser(path))
    os.environ["XLA_PERSISTENT_CACHE_READ_ONLY"] = str(int(bool(readonly)))
    _XLAC.open_disk_cache()


def get_num_cached_compilation_graph() -> int:
    """Returns the number of compiled programs in memory. `XLA_COMPILATION_CACHE_SIZE` bounds it."""
    return _XLAC.cached_programs()
