"""Changes to the modules that FSDP wraps."""

import functools
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from torch_xla._internal.patched_linear import XLAPatchedLinear as XLAPatchedLinear
from torch_xla._internal.patched_linear import apply_xla_patch_to_nn_linear as apply_xla_patch_to_nn_linear
from torch_xla._internal.patched_linear import xla_patched_nn_linear_forward

_xla_patched_nn_linear_forward = xla_patched_nn_linear_forward

_Module = TypeVar("_Module", bound=torch.nn.Module)


def checkpoint_module(module: _Module) -> _Module:
    """Changes the module so that it keeps only its inputs for the backward pass, and returns it.

    Apply it inside the sharding: `XlaFullyShardedDataParallel(checkpoint_module(layer))`.
    """
    module.forward = functools.update_wrapper(
        functools.partial(_checkpointed, module.forward), module.forward
    )
    return module


def _checkpointed(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    # All by position, so that checkpointing sees tensors given by keyword, and takes no keyword for its own.
    def call(*values: Any) -> Any:
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return checkpoint(call, *args, *kwargs.values(), use_reentrant=False)
