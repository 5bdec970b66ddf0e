"""What other code needs to know about `torch.distributed`'s groups of the backend `xla`."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_xla._internal.base.milestones import Milestone
from torch_xla._internal.replicas import world

_OWN_GLOO = "xla_host"
_gloo_twins: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


def is_xla(group: dist.ProcessGroup | None) -> bool:
    """`None` is the default group. A backend such as `cpu:gloo,xla:xla` makes an xla group too."""
    group = group or dist.group.WORLD
    return isinstance(group, dist.ProcessGroup) and group.name() == "xla"


def join() -> None:
    """Afterwards there is a default group, and xla groups can be made of its ranks."""
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    elif dist.get_backend() != "fake":
        world.connect(dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size())


def gloo_backend() -> str:
    """On the network that the ranks already use. PyTorch's listens on the host's name, which may be loopback."""
    if not world.is_connected():
        return "gloo"
    Milestone.FIRST_HOST_GROUP.reach()
    return _OWN_GLOO


def register_own_gloo() -> None:
    dist.Backend.register_backend(
        _OWN_GLOO, lambda store, rank, size, _: world.open_gloo_like_ours(store, rank, size), devices=["cpu"]
    )


def default_device(
    choose: Callable[..., torch.device], group: dist.ProcessGroup | None = None
) -> torch.device:
    return torch.device("xla") if is_xla(group) else choose(group)


def without_flight_recorder(
    attach: Callable[..., None], group: dist.ProcessGroup, *args: Any, **options: Any
) -> None:
    if not is_xla(group):
        attach(group, *args, **options)


def save_over_gloo(execute_save: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """A rank's collectives have one order, which those of a saving thread would upset."""
    group = options.get("process_group") or dist.group.WORLD
    if group is not None and is_xla(group) and not options.get("no_dist"):
        if group not in _gloo_twins:
            _gloo_twins[group] = dist.new_group(
                dist.get_process_group_ranks(group),
                world.timeout(),
                gloo_backend(),
                use_local_synchronization=group is not dist.group.WORLD,
            )
        options["process_group"] = _gloo_twins[group]
    return execute_save(*args, **options)
