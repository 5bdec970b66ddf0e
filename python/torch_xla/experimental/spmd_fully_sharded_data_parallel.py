"""Fully sharded data parallelism by SPMD: the partitioner gathers weights and scatters gradients."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from torch_xla import _XLAC
from torch_xla.distributed.fsdp.wrap import recursive_wrap
from torch_xla.distributed.spmd.layers import apply_backward_optimization_barrier
from torch_xla.distributed.spmd.marking import annotate_custom_sharding, mark_sharding
from torch_xla.distributed.spmd.mesh import Mesh, along_longest, mesh_or_global

_INNER = "_orig_module."
_NAME = "SpmdFullyShardedDataParallel"


class SpmdFullyShardedDataParallel(nn.Module):
    """Splits a module's parameters, and so their gradients and optimizer state, along the mesh axis `"fsdp"`.

    Shard each batch along that axis too. Parameters keep their shapes, so any optimizer, `clip_grad_norm_` and
    `state_dict` work as on one device.

    Args:
        module: Moved to the device. Each parameter that is not sharded yet is split along its longest dimension.
        mesh: By default the global mesh.
        shard_output: Called as `(output, mesh)` after each forward pass, to mark the output. By default the first
            tensor in it that has a dimension is split along its first.
        auto_wrap_policy: Picks submodules to wrap as well, like those of `torch_xla.distributed.fsdp.wrap`.
        auto_wrapper_callable: Wraps them, in place of this class.
        extra_data_axis: Another axis that splits the batch. The parameters are replicated along it.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        mesh: Mesh | None = None,
        shard_output: Callable[[Any, Mesh], object] | None = None,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        super().__init__()
        _check_module(module, wraps_children=auto_wrap_policy is not None)
        self._mesh = mesh_or_global(_NAME, mesh)
        batch_axes = (extra_data_axis, "fsdp") if extra_data_axis else ("fsdp",)
        for axis in batch_axes:
            if self._mesh.get_axis_name_idx(axis) is None:
                raise ValueError(
                    f"{_NAME}: the {axis} axis is not in the mesh, which has {self._mesh.axis_names}"
                )
        if auto_wrap_policy is not None:
            options: dict[str, Any] = {"mesh": self._mesh, "shard_output": shard_output}
            if extra_data_axis:
                options["extra_data_axis"] = extra_data_axis
            wrapper = auto_wrapper_callable or SpmdFullyShardedDataParallel
            recursive_wrap(module, auto_wrap_policy, wrapper, [], [], only_wrap_children=True, **options)
        self._orig_module = module.to("xla")
        self._shard_output = shard_output or functools.partial(_shard_batch, batch_axes)
        for parameter in module.parameters():
            if not _XLAC.is_marked(parameter):
                mark_sharding(parameter, self._mesh, along_longest(parameter.shape, "fsdp"))
        apply_backward_optimization_barrier(module)
        self.register_state_dict_post_hook(_hide_wrapper)
        self.register_load_state_dict_pre_hook(_restore_wrapper)

    @property
    def module(self) -> nn.Module:
        """The wrapped module."""
        return self._orig_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module, and marks its output, which leads the partitioner to split the work by batch."""
        output = self._orig_module(*args, **kwargs)
        self._shard_output(output, self._mesh)
        return output

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Copying and unpickling ask for special methods, which must not be the inner module's.
            if name == "_orig_module" or name.startswith("__"):
                raise
            return getattr(self._orig_module, name)

    def __getitem__(self, key: Any) -> Any:
        return self._orig_module[key]  # type: ignore[index]


def _hide_wrapper(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Transformers saves the wrapper's state, and on resuming loads it into the bare model."""
    for name in [name for name in state if name.startswith(prefix + _INNER)]:
        state[prefix + name.removeprefix(prefix + _INNER)] = state.pop(name)


def _restore_wrapper(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A state from torch_xla 2.9 has the wrapper in its names already."""
    for name in [name for name in state if name.startswith(prefix) and not name.startswith(prefix + _INNER)]:
        state[prefix + _INNER + name.removeprefix(prefix)] = state.pop(name)


def _check_module(module: nn.Module, wraps_children: bool) -> None:
    if isinstance(module, SpmdFullyShardedDataParallel):
        raise RuntimeError(f"{_NAME}: the module is already wrapped")
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise RuntimeError(
            f"{_NAME}: {type(module).__name__} has no forward method; wrap its children instead"
        )
    for name, child in module.named_modules() if wraps_children else ():
        if isinstance(child, SpmdFullyShardedDataParallel):
            raise ValueError(f"{_NAME}: {name} is already wrapped, so there can be no auto_wrap_policy")


def _shard_batch(axes: tuple[str, ...], output: Any, mesh: Mesh) -> None:
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    if not tensors:
        raise RuntimeError(f"{_NAME}: found no tensor in an output of {type(output)}; pass a shard_output")
    batch = next((tensor for tensor in tensors if tensor.dim() > 0), None)
    if batch is not None:
        annotate_custom_sharding(batch, mesh, (axes, *[None] * (batch.dim() - 1)))
