"""The hosts and the shape of a TPU slice, from the variables that GKE sets. No metadata server is asked."""

import math
import os
from urllib.parse import urlsplit

from torch_xla._internal.replicas import world

_FIRST_PORT = 8476
_HOST_SHAPES = {1: [1, 1, 1], 2: [1, 2, 1], 4: [2, 2, 1], 8: [4, 2, 1]}


def host_names() -> list[str]:
    """Empty for a slice of one host."""
    names = os.environ.get("TPU_WORKER_HOSTNAMES", "").replace(",", " ").split()
    return names if len(names) > 1 else []


def host_index() -> int:
    hosts, text = host_names(), os.environ.get("TPU_WORKER_ID", "")
    if not hosts or (not text and world.place().size > 1):
        return world.place().host
    if not (text.isdecimal() and int(text) < len(hosts)):
        raise ValueError(
            f"TPU_WORKER_ID must say which of the {len(hosts)} hosts in TPU_WORKER_HOSTNAMES this is, "
            f"counting from 0, but is {text!r}"
        )
    return int(text)


def pod_size() -> int:
    """The hosts of all the job's slices."""
    return slice_count() * max(1, len(host_names()))


def index_in_pod() -> int:
    count, text = slice_count(), os.environ.get("MEGASCALE_SLICE_ID", "").strip()
    if count > 1 and not (text.isdecimal() and int(text) < count):
        raise ValueError(
            f"MEGASCALE_SLICE_ID must say which of the {count} slices this is, counting from 0, but is {text!r}"
        )
    return (int(text) if count > 1 else 0) * max(1, len(host_names())) + host_index()


def first_host_of_pod() -> str:
    if slice_count() == 1:
        return host_names()[0]
    # It may have a port, which is libtpu's own.
    address = os.environ.get("MEGASCALE_COORDINATOR_ADDRESS", "").strip()
    if not (
        host := address
        if address.count(":") > 1 and "[" not in address
        else urlsplit(f"//{address}").hostname
    ):
        raise ValueError(
            "with several slices, MEGASCALE_COORDINATOR_ADDRESS must name the first host of the first"
        )
    return host


def slice_count() -> int:
    text = os.environ.get("MEGASCALE_NUM_SLICES", "").strip() or "1"
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"MEGASCALE_NUM_SLICES must be a whole number above 0, but is {text!r}")
    return int(text)


def variables_for(local_rank: int, local_size: int, size: int, ranks_per_chip: int) -> dict[str, str]:
    """What tells libtpu that it is one of `size` processes, which meet on ports of their own.

    A machine's own variables describe one process on each host, so they stand only if they fit the job.
    """
    size = max(local_size, size // slice_count())  # Each slice numbers its own.
    spans_hosts = size > local_size
    task = (host_index() if spans_hosts else 0) * local_size + local_rank
    addresses = os.environ.get("TPU_PROCESS_ADDRESSES", "").split(",")
    if len(addresses) == size:
        given = os.environ.get("CLOUD_TPU_TASK_ID", "")
        task = int(given) if given.isdecimal() and os.environ.get("TPU_PROCESS_PORT") else task
    else:
        hosts = host_names() if spans_hosts else ["localhost"]
        if len(hosts) * local_size != size:
            raise RuntimeError(
                f"{size} ranks on TPUs, with {local_size} on each host, need {size // local_size} hosts in "
                f"TPU_WORKER_HOSTNAMES, but it is {os.environ.get('TPU_WORKER_HOSTNAMES', '')!r}"
            )
        addresses = [f"{host}:{_FIRST_PORT + index}" for host in hosts for index in range(local_size)]
    bounds = _process_bounds(size, ranks_per_chip, spans_hosts)
    return {
        "TPU_PROCESS_BOUNDS": ",".join(map(str, bounds)),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": ",".join("1" for _ in bounds),
        "TPU_PROCESS_ADDRESSES": ",".join(addresses),
        "TPU_PROCESS_PORT": addresses[task % size].rpartition(":")[2],
        "CLOUD_TPU_TASK_ID": str(task),
    }


def _process_bounds(size: int, ranks_per_chip: int, spans_hosts: bool) -> list[int]:
    """The grid of the ranks. Where a chip has several, they are a fourth axis."""
    if math.prod(given := _grid("TPU_PROCESS_BOUNDS")) == size:
        return given
    grids_of_chips = [
        _nested("TPU_HOST_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"),
        _nested("TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"),
        [] if spans_hosts else _HOST_SHAPES.get(size // ranks_per_chip, []),
    ]
    for grid in filter(None, grids_of_chips):
        bounds = [*grid, ranks_per_chip] if ranks_per_chip > 1 and len(grid) == 3 else grid
        if math.prod(bounds) == size:
            return bounds
    raise RuntimeError(
        f"the grid of {size} ranks on TPUs is not known; set TPU_HOST_BOUNDS and TPU_CHIPS_PER_HOST_BOUNDS, or "
        "TPU_PROCESS_BOUNDS to the grid itself, like 2,2,1"
    )


def _nested(outer: str, inner: str) -> list[int]:
    return [first * second for first, second in zip(_grid(outer), _grid(inner), strict=False)]


def _grid(variable: str) -> list[int]:
    lengths = (
        [length.strip() for length in os.environ[variable].split(",")] if os.environ.get(variable) else []
    )
    if not all(map(str.isdecimal, lengths)):
        raise ValueError(f"{variable} must be a grid, like 2,2,1, but is {os.environ[variable]!r}")
    return list(map(int, lengths))
