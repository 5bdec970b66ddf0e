"""Keeps Transformers from splitting a step, and completes what its `Trainer` leaves out under XLA's FSDP."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

_SPMD_WRAPPER = "torch_xla.experimental.spmd_fully_sharded_data_parallel"


def keep_mask(can_skip: Callable[..., bool], padding_mask: Tensor | None, *args: Any, **kwargs: Any) -> bool:
    """Reading the mask would wait for the step before, and give batches without padding a program of their own."""
    is_on_device = isinstance(padding_mask, Tensor) and padding_mask.device.type == "xla"
    return not is_on_device and can_skip(padding_mask, *args, **kwargs)


def prepare_wrapped(
    wrap: Callable[..., nn.Module], trainer: Any, model: nn.Module, *args: Any, **kwargs: Any
) -> nn.Module:
    """`Trainer` puts the optimizer off until the model is wrapped, and then skips the branch that makes it.

    The same branch would have put the forward pass under autocast.
    """
    wrapped = wrap(trainer, model, *args, **kwargs)
    if wrapped is model or not trainer.is_fsdp_xla_enabled:
        return wrapped
    if trainer.accelerator.native_amp:
        operations = sys.modules["accelerate.utils.operations"]
        wrapped.forward = operations.convert_outputs_to_fp32(trainer.accelerator.autocast()(wrapped.forward))
    trainer.model, bare = wrapped, trainer.model
    try:
        trainer.create_optimizer()
    finally:
        trainer.model = bare
    return wrapped


def save_loadably(save: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Of FSDPv2's wrapper, `Trainer` would save the state dict alone, with an adapter's frozen base."""
    if type(model).__module__ == _SPMD_WRAPPER and hasattr(model, "peft_config"):
        model = model.module  # type: ignore[assignment]
    save(model, *args, **kwargs)
