"""The part of the table of patches that is about Hugging Face's libraries."""

from collections.abc import Callable
from typing import Any

from torch_xla._internal.base.milestones import Milestone
from torch_xla._internal.patches import hf_accelerate, hf_meshes, hf_transformers, hub_kernels
from torch_xla._internal.patches.kinds import Patch, Register, WrapIfImported
from torch_xla._internal.steps import host_state


def _of_accelerate(target: str, wrapper: Callable[..., Any], why: str) -> Patch:
    """Accelerate imports `torch_xla` early in its own import, and its launchers late. It makes the first use itself."""
    return WrapIfImported(
        targets=(f"accelerate.{target}",),
        after="accelerate.launchers",
        wrapper=wrapper,
        why=why,
        when=Milestone.IMPORT,
    )


def _of_trainer(name: str, wrapper: Callable[..., Any], why: str) -> Patch:
    module = "transformers.trainer"
    return WrapIfImported(targets=(f"{module}:{name}",), after=module, wrapper=wrapper, why=why)


PATCHES: tuple[Patch, ...] = (
    Register(
        targets=("kernels._internals.layer.kernelize:_validate_device_type",),
        register=hub_kernels.accept_xla,
        why="Hugging Face's `kernels` raises for a device that is not on its list, which stops Transformers from "
        "training.",
    ),
    WrapIfImported(
        targets=("transformers.utils.import_utils:is_cuda_stream_capturing",),
        after="transformers.utils.import_utils",
        wrapper=host_state.or_is_capturing,
        why="Transformers then reads no mask's values in a step that is being captured, as in a CUDA graph.",
        when=Milestone.FIRST_CAPTURE,
    ),
    _of_accelerate(
        "state:AcceleratorState.__init__",
        hf_accelerate.keep_weights_wide,
        "For `bf16` on a TPU it sets `XLA_USE_BF16`, under which weights lose their small updates.",
    ),
    _of_accelerate(
        "utils.launch:prepare_tpu", hf_accelerate.launch_with_autocast, "The same in `accelerate launch`."
    ),
    _of_accelerate(
        "utils.imports:is_bf16_available",
        hf_accelerate.has_bf16_autocast,
        "Lets it use autocast there instead, as on CUDA.",
    ),
    _of_accelerate(
        "accelerator:Accelerator._get_named_parameters",
        hf_accelerate.names_before_compiling,
        "On XLA, `prepare` matches parameters by names that its own `torch.compile` has changed.",
    ),
    _of_accelerate("utils.operations:gather_object", hf_accelerate.gather_object, "It refuses XLA."),
    _of_accelerate(
        "utils.operations:_tpu_broadcast",
        hf_accelerate.broadcast,
        "Keeps to the given source inside lists and dictionaries, and writes in place, as on CUDA.",
    ),
    _of_accelerate(
        "state:AcceleratorState.__init__", hf_meshes.use_fsdp2, "On XLA it ignores a plugin for FSDP2."
    ),
    _of_accelerate(
        "parallelism_config:ParallelismConfig._validate_accelerator",
        hf_meshes.count_as_several_devices,
        "It refuses XLA's ranks.",
    ),
    WrapIfImported(
        targets=("transformers.distributed.utils:initialize_distributed_mesh",),
        after="transformers.distributed.utils",
        wrapper=hf_meshes.meshes_on_the_device,
        why="In an `xla` group, `from_pretrained` would shard the model over PyTorch's accelerator or the CPU.",
        when=Milestone.FIRST_XLA_GROUP,
    ),
    WrapIfImported(
        targets=(
            "transformers.masking_utils:_ignore_causal_mask_sdpa",
            "transformers.masking_utils:_ignore_bidirectional_mask_sdpa",
        ),
        after="transformers.masking_utils",
        wrapper=hf_transformers.keep_mask,
        why="They read the attention mask in each forward pass, to drop one of all ones, which splits the step.",
    ),
    _of_trainer(
        "Trainer._wrap_model",
        hf_transformers.prepare_wrapped,
        "With XLA's FSDP, `Trainer` makes no optimizer, enters no autocast, and refuses most kinds of output.",
    ),
    _of_trainer(
        "save_tpu_checkpoint",
        hf_transformers.save_loadably,
        "With FSDPv2 it would save no configuration, and no adapter's files.",
    ),
    _of_trainer(
        "Trainer.save_model",
        hf_transformers.save_as_subclass_does,
        "On XLA it ignores how a subclass saves, so sentence-transformers could not load its checkpoints.",
    ),
    _of_trainer(
        "_is_peft_model",
        hf_transformers.is_peft_model,
        "It would not know an adapter inside XLA's FSDP, and so not load the best one at the end.",
    ),
    _of_accelerate(
        "utils.modeling:is_peft_model",
        hf_transformers.is_peft_model,
        "The same for TRL, which would look for a separate reference model.",
    ),
    Register(
        targets=("peft.utils.integrations:_TORCH_WRAPPER_NAMES",),
        register=hf_transformers.name_wrappers_to_peft,
        why="PEFT would find no adapter in a layer that XLA's FSDP wraps, and save an empty file.",
    ),
)
