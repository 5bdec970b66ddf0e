"""`torch.ops.xla.dynamo_mark_sharding`, which is `mark_sharding` as an operator, so that `torch.compile` keeps it.

It takes a tensor, the mesh's device IDs and shape, and the `str` of its axis names and of the partition spec. It
returns the tensor, and does nothing on other devices.
"""

import ast
import functools

import torch
from torch import Tensor

from torch_xla._internal.spmd import marks
from torch_xla.distributed.spmd.mesh import Mesh, sharding_for

_ARGUMENTS = "(Tensor input, int[] device_ids, int[] mesh_shape, str axis_names, str partition_spec)"


_parse = functools.lru_cache(1024)(ast.literal_eval)


@functools.lru_cache(64)
def _mesh(device_ids: tuple[int, ...], mesh_shape: tuple[int, ...], axis_names: str) -> Mesh:
    return Mesh(device_ids, mesh_shape, _parse(axis_names))


def _mark(
    input: Tensor, device_ids: list[int], mesh_shape: list[int], axis_names: str, partition_spec: str
) -> None:
    if input.device.type != "xla":
        return
    caller = "dynamo_mark_sharding"
    try:
        _, spec = _parse(axis_names), _parse(partition_spec)
    except (SyntaxError, ValueError):
        raise ValueError(
            f"{caller}: expected the str of two tuples, but got {axis_names!r} and {partition_spec!r}"
        ) from None
    marks.check_shardable(caller, input)
    marks.mark(
        input,
        sharding_for(caller, input.shape, _mesh(tuple(device_ids), tuple(mesh_shape), axis_names), spec),
    )


def _mark_and_return(input: Tensor, *arguments: object) -> Tensor:
    torch.ops.xla.mark_sharding_in_place(input, *arguments)
    return input


# An operator that a graph keeps cannot return its own input, so the one that users call is made of another.
torch.library.define("xla::mark_sharding_in_place", f"{_ARGUMENTS} -> ()")
torch.library.impl("xla::mark_sharding_in_place", "CompositeExplicitAutograd", _mark)
torch.library.register_fake("xla::mark_sharding_in_place", lambda *_: None)
torch.fx.node.has_side_effect(torch.ops.xla.mark_sharding_in_place.default)

torch.library.define("xla::dynamo_mark_sharding", f"{_ARGUMENTS} -> Tensor")
torch.library.impl("xla::dynamo_mark_sharding", "CompositeImplicitAutograd", _mark_and_return)
torch.fx.node.has_side_effect(torch.ops.xla.dynamo_mark_sharding)
torch.fx.node.has_side_effect(torch.ops.xla.dynamo_mark_sharding.default)
