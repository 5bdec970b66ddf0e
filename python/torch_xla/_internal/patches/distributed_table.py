"""The part of the table of patches that is about device meshes, and what PyTorch builds on them."""

import functools
from collections.abc import Callable
from typing import Any

from torch_xla._internal.base.milestones import Milestone
from torch_xla._internal.dtensor import (
    attention,
    first_fsdp,
    fsdp_pacing,
    fsdp_ranks,
    meshes,
    parameters,
    rank_tensors,
    spmd_fsdp,
    spmd_styles,
    spmd_tensors,
)
from torch_xla._internal.patches import late_imports, optimizers, torch_versions
from torch_xla._internal.patches.kinds import Patch, Register, Wrap, WrapIfImported
from torch_xla._internal.replicas import original_fsdp, process_groups
from torch_xla._internal.sharded_checkpoints import defaults

_MESH = "torch.distributed.device_mesh:DeviceMesh"
_RANKS, _DEVICES = Milestone.FIRST_MESH_OF_RANKS, Milestone.FIRST_MESH_OF_DEVICES


def _wrap(when: Milestone, target: str, wrapper: Callable[..., Any], why: str) -> Patch:
    target = f"torch.distributed.{target}"
    return WrapIfImported(
        targets=(target,), after=target.partition(":")[0], wrapper=wrapper, why=why, when=when
    )


def _after(module: str, register: Callable[[], None]) -> Callable[[], None]:
    return functools.partial(late_imports.when_imported, f"torch.distributed.{module}", lambda _: register())


PATCHES: tuple[Patch, ...] = (
    Wrap(
        targets=(f"{_MESH}.__init__",),
        wrapper=meshes.set_up,
        why="PyTorch gives a mesh of xla devices no process groups, no coordinates and no sub-meshes.",
        when=Milestone.IMPORT,
    ),
    _wrap(
        Milestone.IMPORT,
        "tensor._api:distribute_tensor",
        meshes.distribute_tensor,
        "For a mesh of xla devices it never makes a `DTensor`, and drops `src_data_rank`.",
    ),
    _wrap(
        Milestone.IMPORT,
        "fsdp._fully_shard._fsdp_init:_init_default_mesh",
        meshes.default_mesh,
        "In SPMD mode or an `xla` group, `fully_shard` without a mesh would move the model off the device.",
    ),
    # The process group.
    Register(
        targets=("torch.distributed:Backend",),
        register=process_groups.register_own_gloo,
        why="Adds `xla_host`: Gloo, on the network that the ranks already use.",
        when=Milestone.FIRST_HOST_GROUP,
    ),
    Wrap(
        targets=("torch.distributed.distributed_c10d:_maybe_attach_flight_recorder",),
        wrapper=process_groups.without_flight_recorder,
        why="The flight recorder refuses a group that has no backend in C++.",
        when=Milestone.FIRST_XLA_GROUP,
        versions=torch_versions.WITH_FLIGHT_RECORDER_HOOK,
    ),
    Wrap(
        targets=("torch.distributed.distributed_c10d:_get_pg_default_device",),
        wrapper=process_groups.default_device,
        why="It would put the state that is loaded in an `xla` group on the CPU, which that group serves too.",
        when=Milestone.FIRST_XLA_GROUP,
    ),
    _wrap(
        Milestone.FIRST_XLA_GROUP,
        "checkpoint._async_thread_executor:_ThreadBasedAsyncCheckpointExecutor.execute_save",
        process_groups.save_over_gloo,
        "Gives `async_save` a Gloo group, since its thread's collectives would get between those of training.",
    ),
    _wrap(
        Milestone.FIRST_XLA_GROUP,
        "fsdp._common_utils:_FSDPDeviceHandle.__init__",
        first_fsdp.handle,
        "PyTorch's first FSDP would look for its accelerator, and wait for the device before each gather.",
    ),
    # Checkpoints.
    Wrap(
        targets=("torch.optim:Optimizer.load_state_dict",),
        wrapper=original_fsdp.load_optimizer_state,
        why="Cuts anew the state that torch_xla saved for its FSDP shards.",
        when=Milestone.FIRST_FSDP_WRAPPER,
    ),
    *(
        _wrap(Milestone.FIRST_MESH_OF_PROCESSES, f"checkpoint.state_dict_{target}", wrapper, why)
        for target, wrapper, why in (
            (
                "saver:_save_state_dict",
                defaults.save,
                "One process would read a tensor whole, which takes them all.",
            ),
            ("loader:_load_state_dict", defaults.load, "Each process would load every tensor whole."),
            ("saver:async_save", defaults.async_save, "Each process would copy every tensor whole."),
        )
    ),
    # Meshes of ranks.
    Wrap(
        targets=(f"{_MESH}._create_unflatten_mesh",),
        wrapper=meshes.unflatten,
        why="Gives the new axes `xla` groups, whatever the default group is.",
        when=_RANKS,
    ),
    Wrap(
        targets=("torch.optim.optimizer:_default_to_fused_or_foreach",),
        wrapper=optimizers.one_by_one_if_unlike,
        why="Its default would fail for a model of which only some parameters are `DTensor`s of one mesh.",
        when=_RANKS,
    ),
    _wrap(
        _RANKS,
        "tensor._redistribute:redistribute_local_tensor",
        rank_tensors.without_waiting,
        "With `async_op`, as between parallel layers, the result would be a subclass that slows the next operator.",
    ),
    _wrap(
        _RANKS,
        "tensor.experimental._context_parallel._attention:_context_parallel_buffers",
        rank_tensors.refuse_context_parallelism,
        "Raises. The device's attention would mask the reordered sequence wrongly.",
    ),
    Register(
        targets=(attention.OPERATOR, "torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers"),
        register=_after("tensor", attention.register),
        why="An XLA kernel, and a handler in `DTensor`'s dispatcher, that attend on each rank's shards.",
        when=_RANKS,
    ),
    Wrap(
        targets=("torch.functional:norm",),
        wrapper=rank_tensors.norm,
        why="For a device that it does not list it calls an old operator, which gives one shard's norm.",
        when=_RANKS,
    ),
    _wrap(
        _RANKS,
        "tensor._random:OffsetBasedRNGTracker._get_device_state",
        rank_tensors.random_state_on_host,
        "Each random operator would move the generator's state to the device, and read it back.",
    ),
    _wrap(
        _RANKS,
        "fsdp._fully_shard._fsdp_collectives:foreach_all_gather",
        fsdp_ranks.all_gather,
        "Gathers a module's parameters as a list, without copying them into one buffer.",
    ),
    _wrap(
        _RANKS,
        "fsdp._fully_shard._fsdp_collectives:foreach_all_gather_copy_out",
        fsdp_ranks.copy_out,
        "Takes that list.",
    ),
    _wrap(
        _RANKS,
        "fsdp._fully_shard._fsdp_collectives:foreach_reduce",
        fsdp_ranks.reduce,
        "Gradients would be parts of one buffer, which a write to any of them replaces whole.",
    ),
    _wrap(
        _RANKS,
        "fsdp._fully_shard._fsdp_state:FSDPState._root_pre_forward",
        fsdp_ranks.begin_forward,
        "Moves a model's inputs to the device, as on CUDA.",
    ),
    _wrap(
        _RANKS,
        "fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.unshard",
        fsdp_pacing.unshard,
        "Puts a barrier before a gather, which XLA would move to the start of the step.",
    ),
    _wrap(
        _RANKS,
        "fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.pre_forward",
        fsdp_pacing.pre_forward,
        "Ties that barrier to the inputs of the module before.",
    ),
    _wrap(
        _RANKS,
        "fsdp._fully_shard._fsdp_init:_init_param_group",
        fsdp_ranks.without_pinning,
        "Offloading to the CPU would pin memory, which takes one of PyTorch's accelerators.",
    ),
    Register(
        targets=tuple(fsdp_ranks.KERNELS),
        register=_after("fsdp._fully_shard._fsdp_collectives", fsdp_ranks.register_kernels),
        why="XLA kernels for the operators with which `fully_shard` packs and unpacks.",
        when=_RANKS,
    ),
    # Meshes of devices.
    Wrap(
        targets=(f"{_MESH}.mesh",),
        wrapper=meshes.entries,
        why="A sub-mesh would look for this rank among its devices.",
        when=_DEVICES,
    ),
    Wrap(
        targets=(f"{_MESH}.get_group", f"{_MESH}.get_coordinate"),
        wrapper=meshes.refuse_without_ranks,
        why="Says why such a mesh has neither.",
        when=_DEVICES,
    ),
    _wrap(_DEVICES, "tensor._api:DTensor.from_local", spmd_tensors.from_local, "Gives a sharded copy."),
    _wrap(
        _DEVICES,
        "tensor._api:_dtensor_init_helper",
        spmd_tensors.create,
        "Makes `zeros`, `randn` and the others give a sharded tensor.",
    ),
    *(
        _wrap(_DEVICES, f"tensor.parallel.style:{style}._apply", wrapper, f"Marks {what}.")
        for style, wrapper, what in (
            ("ColwiseParallel", spmd_styles.by_columns, "a layer's weights, input and output"),
            ("RowwiseParallel", spmd_styles.by_rows, "the same"),
            ("SequenceParallel", spmd_styles.by_sequence, "a module's input and output"),
            ("PrepareModuleInput", spmd_styles.prepare_inputs, "its inputs"),
            ("PrepareModuleOutput", spmd_styles.prepare_outputs, "its outputs"),
        )
    ),
    _wrap(
        _DEVICES,
        "fsdp._fully_shard._fsdp_init:_get_mesh_info",
        spmd_fsdp.describe_mesh,
        "`fully_shard` would ask the mesh for process groups.",
    ),
    _wrap(
        _DEVICES,
        "fsdp._fully_shard._fsdp_init:_init_param_group",
        spmd_fsdp.shard,
        "Marks the parameters and the batch, and leaves the collectives to the partitioner.",
    ),
    Wrap(
        targets=("torch.nn:Module._apply", "torch.nn:Module._load_from_state_dict"),
        wrapper=parameters.mark_new_ones,
        why="Marks the parameters that replace sharded ones, as `to_empty` does those on the meta device.",
        when=_DEVICES,
    ),
)
