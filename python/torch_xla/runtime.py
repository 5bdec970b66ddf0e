"""The runtime's device type, and this process's place among the replicas.

A process is one replica, however many devices it can use, and under SPMD all the processes together are. Only the
functions that count or describe devices start the runtime.
"""

import os
import socket

from torch_xla import _XLAC
from torch_xla._internal import tpu
from torch_xla._internal.base import settings, spmd_mode
from torch_xla._internal.device.indices import DeviceLike, index_of
from torch_xla._internal.plugins import mesh_job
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
    """Returns the number of replicas, which under SPMD is 1."""
    return world.replica().size


def global_ordinal() -> int:
    """Returns this replica's rank among all."""
    return world.replica().rank


def _init_world_size_ordinal() -> None:
    """Connects this rank to the others, so that a compiled function finds the two answers above settled."""
    world.ensure_connected()


def local_ordinal() -> int:
    """Returns this replica's rank on its host."""
    return world.replica().local_rank


def process_count() -> int:
    """Returns the number of processes on all hosts."""
    return mesh_job.place().size


def process_index() -> int:
    """Returns this process's rank among all."""
    return mesh_job.place().rank


def local_process_count() -> int:
    """Returns the number of processes on this host."""
    return world.place().local_size


def host_index() -> int:
    """Returns this host's rank."""
    return mesh_job.place().host


def addressable_device_count() -> int:
    """Returns the number of devices that this process can use."""
    return _XLAC.device_count()


def local_device_count() -> int:
    """Returns the number of devices on this host."""
    return world.replica().local_size * addressable_device_count()


def global_device_count() -> int:
    """Returns the number of devices on all hosts."""
    return world_size() * addressable_device_count()


def addressable_runtime_device_count() -> int:
    """Returns the number of physical devices that this process can use."""
    return _XLAC.own_device_count()


def global_runtime_device_count() -> int:
    """Returns the number of physical devices on all hosts."""
    if is_spmd():
        return _XLAC.physical_device_count()
    # A TPU slice's plugin knows the other hosts' chips before their processes have met.
    return (
        process_count() * addressable_runtime_device_count()
        if process_count() > 1
        else _XLAC.known_device_count()
    )


def runtime_device_attributes(device: DeviceLike) -> dict[str, object]:
    """Returns a device's `name`, such as `"CPU:0"`, its `kind`, and what its plugin adds, such as a TPU's `coords`.

    The name also identifies the device.
    """
    if isinstance(device, str):
        device = device.replace(f"{device_type()}:", "xla:")
    # A mesh may have more devices than PyTorch can name.
    is_numbered = isinstance(device, str) and is_spmd() and device.removeprefix("xla:").isdecimal()
    return _attributes(int(str(device).removeprefix("xla:")) if is_numbered else index_of(device))


def _attributes(index: int) -> dict[str, object]:
    return {**_XLAC.device_attributes(index), "name": f"{device_type()}:{index}"}


def global_runtime_device_attributes() -> list[dict[str, object]]:
    """Returns `runtime_device_attributes` of every device. Of other replicas' devices it has the name and kind."""
    if is_spmd():
        return [_attributes(index) for index in range(global_runtime_device_count())]
    own = [runtime_device_attributes(index) for index in range(addressable_runtime_device_count())]
    first = process_index() * len(own)
    others = [{"kind": own[0]["kind"]}] * global_runtime_device_count()
    every = [*others[:first], *own, *others[first + len(own) :]]
    return [{**attributes, "name": f"{device_type()}:{index}"} for index, attributes in enumerate(every)]


def get_master_ip() -> str:
    """Returns the address of the first host."""
    mesh_job.place()
    return socket.gethostbyname(os.environ.get("MASTER_ADDR", "127.0.0.1"))


def use_spmd(auto: bool | None = False) -> None:
    """Makes `xla:0` stand for all the devices of all the job's processes, over which tensors can then be sharded.

    It lasts until the process ends. Tensors that are already on `xla:0` become replicated. It sets
    `XLA_USE_SPMD=1`, which other libraries read. With several processes it waits for the others, and must come
    before the first use of the device if each is to have more than one.

    Args:
        auto: Not supported: XLA's automatic sharding is no part of a PJRT plugin's interface.
    """
    if auto:
        raise NotImplementedError("use_spmd: auto=True is not supported; say how to shard with mark_sharding")
    if world.is_imagined():
        raise RuntimeError(
            "use_spmd: replicas are being planned; call it before plan, or give the command --spmd"
        )
    was_asked_for = settings.flag("XLA_USE_SPMD")
    os.environ["XLA_USE_SPMD"] = "1"  # A runtime that has yet to start then takes all of its devices.
    try:
        if not is_spmd():
            mesh_job.join()
        spmd_mode.turn_on()
    except BaseException:
        if not was_asked_for:
            os.environ.pop("XLA_USE_SPMD")
        raise
    _XLAC.set_default_device(0)


def is_spmd() -> bool:
    """Returns whether one program runs sharded over several devices."""
    return spmd_mode.is_spmd()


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
