"""Keeps Transformers from splitting a step, and completes what its `Trainer` leaves out under XLA's FSDP."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torch_xla._internal.patches import late_imports
from torch_xla._internal.replicas import host


def _is_fsdp_v2(model: Any) -> bool:
    return type(model).__name__ == "SpmdFullyShardedDataParallel"


def keep_mask(can_skip: Callable[..., bool], padding_mask: Tensor | None, *args: Any, **kwargs: Any) -> bool:
    """Reading the mask would wait for the step before, and give batches without padding a program of their own."""
    is_on_device = isinstance(padding_mask, Tensor) and padding_mask.device.type == "xla"
    return not is_on_device and can_skip(padding_mask, *args, **kwargs)


def prepare_wrapped(
    wrap: Callable[..., Any], trainer: Any, model: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """`Trainer` puts the optimizer off until the model is wrapped, and then skips the branch that makes it.

    The same branch would have put the forward pass under autocast.
    """
    wrapped = wrap(trainer, model, *args, **kwargs)
    if wrapped is model or not trainer.is_fsdp_xla_enabled:
        return wrapped
    if _is_fsdp_v2(wrapped):
        wrapped._shard_output = functools.partial(_shard_logits, wrapped._shard_output)
    if trainer.accelerator.native_amp:
        operations = sys.modules["accelerate.utils.operations"]
        wrapped.forward = operations.convert_outputs_to_fp32(trainer.accelerator.autocast()(wrapped.forward))
    trainer.model, bare = wrapped, trainer.model
    try:
        trainer.create_optimizer()
    finally:
        trainer.model = bare
    return wrapped


def _shard_logits(shard: Callable[[Any, Any], None], output: Any, mesh: Any) -> None:
    """`Trainer`'s own knows one class of output. One without a mark is split as the batch is."""
    logits = getattr(output, "logits", output)
    first = logits[0] if isinstance(logits, tuple) else logits
    if isinstance(first, Tensor) and first.dim() == 3:
        shard(first, mesh)


def is_peft_model(is_peft: Callable[[Any], bool], model: Any) -> bool:
    """The wrappers pass on all that is then asked of them."""
    if type(model).__name__ == "XlaFullyShardedDataParallel":
        return is_peft(model.module.module)
    return is_peft(model.module if _is_fsdp_v2(model) else model)


def name_wrappers_to_peft() -> None:
    """The attributes in which XLA's two FSDP classes keep what they wrap. Saved names do not have them."""
    late_imports.when_imported(
        "peft.utils.integrations",
        lambda module: (
            vars(module).get("_TORCH_WRAPPER_NAMES", set()).update(["_orig_module", "_fpw_module"])
        ),
    )


def save_loadably(
    save: Callable[..., None],
    model: Any,
    args: Any,
    accelerator: Any,
    processing_class: Any,
    is_fsdp_xla_v1_enabled: bool,
    output_dir: str | None = None,
) -> None:
    """Of FSDPv2's wrapper, `Trainer` would save the state dict alone, with an adapter's frozen base."""
    if _is_fsdp_v2(model):
        if hasattr(model, "peft_config"):
            model = model.module
        elif args.should_save and hasattr(model, "save_pretrained") and hasattr(model, "config"):
            model.config.save_pretrained(output_dir or args.output_dir)
    save(model, args, accelerator, processing_class, is_fsdp_xla_v1_enabled, output_dir)


def save_as_subclass_does(
    save_model: Callable[..., None], trainer: Any, output_dir: str | None = None, _internal_call: bool = False
) -> None:
    """On XLA it passes over a subclass's `_save`, such as the one that writes sentence-transformers' format."""
    has_own_way = type(trainer)._save is not sys.modules["transformers.trainer"].Trainer._save
    if not has_own_way or trainer.args.device.type != "xla" or trainer.is_fsdp_xla_enabled:
        return save_model(trainer, output_dir, _internal_call)
    host.rendezvous("saving_checkpoint")
    if trainer.args.should_save:
        trainer._save(output_dir or trainer.args.output_dir)
    if trainer.args.push_to_hub and not _internal_call:
        trainer.push_to_hub(commit_message="Model save", revision=trainer.args.hub_revision)
