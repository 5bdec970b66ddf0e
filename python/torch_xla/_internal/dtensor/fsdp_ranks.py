"""How `fully_shard` moves parameters and gradients between ranks.

PyTorch packs them into one buffer, by writes to its parts. Here each such write would be an operation on the whole
buffer, and a collective takes a list anyway.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torch_xla._internal.dtensor import fsdp_pacing
from torch_xla._internal.replicas import process_groups
from torch_xla._internal.replicas.primitives import Group


class Gathered(NamedTuple):
    """For each parameter, its parts with the ranks along a new first axis. FSDP reads the other two fields."""

    stacks: list[list[Tensor]]
    all_gather_event: None = None
    all_gather_work: None = None


def all_gather(
    packed: Callable[..., Any],
    parameters: Sequence[Any],
    group: dist.ProcessGroup,
    async_op: bool,
    copy_stream: object,
    gather_stream: object,
    device: torch.device,
    gather: object,
) -> Any:
    if (
        device.type != "xla"
        or not process_groups.is_xla(group)
        or type(gather).__name__ != "DefaultAllGather"
    ):
        return packed(parameters, group, async_op, copy_stream, gather_stream, device, gather)
    with torch.no_grad():
        shards = [parameter.all_gather_inputs for parameter in parameters]
        ranks = Group(dist.get_process_group_ranks(group))
        stacks = iter(ranks.all_gather([part for parts in shards for part in parts]))
    return Gathered([[next(stacks) for _ in parts] for parts in shards])


def _rows(parameter: Any) -> list[int]:
    """For each part, the product of its sizes before the sharded one. From PyTorch 2.16 an extension chooses them."""
    if hasattr(parameter, "all_gather_output_layouts"):
        return [layout.outer_size for layout in parameter.all_gather_output_layouts]
    rows: int = parameter.padded_sharded_param_size[: parameter.fsdp_placement.dim].numel()
    return [rows] * len(parameter.all_gather_outputs)


def copy_out(
    unpack: Callable[..., None],
    result: Any,
    parameters: Sequence[Any],
    group: dist.ProcessGroup,
    **options: Any,
) -> None:
    if not isinstance(result, Gathered):
        return unpack(result, parameters, group, **options)
    for parameter, stacks in zip(parameters, result.stacks, strict=True):
        sizes, dtypes = [stack.shape[1] for stack in stacks], [stack.dtype for stack in stacks]
        parameter.init_all_gather_outputs(sizes, dtypes, group.size(), stacks[0].device)
        parameter.alloc_all_gather_outputs()
        for whole, stack, rows in zip(parameter.all_gather_outputs, stacks, _rows(parameter), strict=True):
            if rows > 1:
                # The rows of an uneven parameter leave out the last ranks' padding.
                stack = stack.unflatten(1, (rows, -1)).transpose(0, 1).flatten(1)[:, : len(whole) // rows]
            count = min(len(whole), stack.numel())
            # Autograd has saved views of it, and must not take the refill for a change.
            whole.data[:count].copy_(stack.reshape(-1)[:count])


def reduce(packed: Callable[..., Any], parameters: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """Gives each gradient a storage of its own, so that clipping one does not rewrite them all."""
    result = packed(parameters, *args, **kwargs)
    for parameter in parameters:
        if (grad := parameter.sharded_param.grad) is not None and grad.device.type == "xla":
            shard = grad._local_tensor
            if shard.untyped_storage().nbytes() != shard.nbytes:
                grad._local_tensor = shard.clone()
    return result


def without_pinning(manage: Callable[..., None], *args: Any, **options: Any) -> None:
    *leading, device, choose_placement, precision, offload = args
    if device.type == "xla" and getattr(offload, "pin_memory", False):
        offload = dataclasses.replace(offload, pin_memory=False)
    manage(*leading, device, choose_placement, precision, offload, **options)


def begin_forward(prepare: Callable[..., Any], state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    """The outermost module moves its inputs to the device, as on the accelerators that PyTorch lists."""
    args, kwargs = prepare(state, module, args, kwargs)
    if state._device.type == "xla" and state._state_ctx.iter_forward_root is state:
        fsdp_pacing.begin_forward(state)
        if args or kwargs:
            [args], [kwargs] = dist.utils._to_kwargs(args, kwargs, state._device, False)
    return args, kwargs


def _all_gather_copy_in(
    shards: list[Tensor], output: Tensor, sizes: list[int], length: int, rank: int
) -> tuple[Tensor, Tensor]:
    return output.narrow(0, length * rank, length).copy_(torch.cat(shards)), output


def _split_with_sizes_copy(whole: Tensor, sizes: list[int], dim: int = 0, *, out: list[Tensor]) -> None:
    for destination, part in zip(out, whole.split(sizes, dim), strict=True):
        destination.copy_(part)


def _chunk_cat(tensors: list[Tensor], dim: int, num_chunks: int, *, out: Tensor) -> None:
    def in_chunks(tensor: Tensor) -> Tensor:
        if missing := -tensor.shape[dim] % num_chunks:
            tensor = torch.constant_pad_nd(tensor, [0, 0] * (tensor.dim() - dim - 1) + [0, missing])
        return tensor.reshape(*tensor.shape[:dim], num_chunks, tensor.shape[dim:].numel() // num_chunks)

    out.copy_(torch.cat([in_chunks(tensor) for tensor in tensors], dim + 1))


KERNELS: dict[str, Callable[..., Any]] = {
    "fsdp::all_gather_copy_in": _all_gather_copy_in,
    "fsdp::split_with_sizes_copy": _split_with_sizes_copy,
    "fsdp::chunk_cat": _chunk_cat,
}


def register_kernels() -> None:
    for name, kernel in KERNELS.items():
        torch.library.impl(name, "XLA", kernel)
