"""Every change that Lazuli makes to another library. `docs/patches.md` is written from this table.

A job that imports `torch_xla` and never uses the device must run as it would without the import. So a patch waits
for the first use of the device, unless that very use needs it, and then it passes every other call on unchanged.
"""

from torch_xla._internal.attention import flex, jagged, varlen
from torch_xla._internal.base.milestones import Milestone
from torch_xla._internal.ops import grouped_matmul, recurrent, sparse_gradients
from torch_xla._internal.patches import (
    autograd,
    checkpoints,
    cuda_autocast,
    device_type,
    distributed_table,
    dynamic_marks,
    fake_tensors,
    hf_table,
    higher_order,
    inductor,
    late_imports,
    optimizers,
    pallas_interpreter,
    pickling,
    point_to_point,
    saved_tensors,
    seeding,
    sharded_gradients,
    storages,
    sync_batch_norm,
    torch_profiler,
    torch_versions,
    torchao_int4,
)
from torch_xla._internal.patches.kinds import OptIn, Patch, Register, Wrap, WrapIfImported
from torch_xla._internal.replicas import sharded_parameters
from torch_xla._internal.steps import host_state, unmarked_steps
from torch_xla._internal.tracing import trace


def _storage(*methods: str) -> tuple[str, ...]:
    return tuple(f"torch:UntypedStorage.{method}" for method in methods)


_CHECKPOINT_BARRIER = "Puts a barrier before a recomputation, which XLA would merge with the forward pass."
_NO_ADDRESS = "Raises for an xla storage, which has no address to share or to take."

PATCHES: tuple[Patch, ...] = (
    # The device type.
    Register(
        targets=("torch:xla",),
        register=device_type.add_module,
        why="PyTorch looks for a device type's generators and settings in a module of its name.",
        when=Milestone.IMPORT,
    ),
    Register(
        targets=("torch._C:DispatchKey.AutocastXLA",),
        register=device_type.name_autocast_key,
        why="`torch.library.register_autocast` looks the key up by this name.",
        when=Milestone.IMPORT,
    ),
    Register(
        targets=(grouped_matmul.OPERATOR,),
        register=grouped_matmul.register,
        why="An XLA kernel whose shapes do not depend on the routing. PyTorch's reads the groups' sizes.",
        when=Milestone.IMPORT,
    ),
    Register(
        targets=recurrent.OPERATORS,
        register=recurrent.register,
        why="PyTorch's own unroll the sequence, and a long one takes minutes to compile.",
        when=Milestone.IMPORT,
    ),
    Register(
        targets=("sys:meta_path",),
        register=late_imports.watch,
        why="A finder that patches a library's module if the job imports it later, and one that explains ours that "
        "are absent.",
        when=Milestone.IMPORT,
    ),
    # Random numbers.
    Wrap(
        targets=("torch.random:_seed_custom_device",),
        wrapper=seeding.seed_xla_too,
        why="`torch.manual_seed` and `torch.seed` know a fixed list of device types.",
        when=Milestone.IMPORT,
    ),
    Wrap(
        targets=("torch.random:fork_rng",),
        wrapper=seeding.fork_xla_too,
        why="By default it restores only the CPU and PyTorch's accelerator, which an xla device never is.",
        when=Milestone.IMPORT,
    ),
    # Autograd and checkpointing.
    Wrap(
        targets=("torch.autograd.graph:_engine_run_backward",),
        wrapper=autograd.run_on_this_thread,
        why="Runs backward on the calling thread, and counts the passes of a loop that never calls `sync`.",
    ),
    Wrap(
        targets=("torch.utils.checkpoint:CheckpointFunction.forward",),
        wrapper=checkpoints.reentrant_forward,
        why="Keeps XLA from starting a checkpointed block before its inputs exist.",
    ),
    Wrap(
        targets=("torch.utils.checkpoint:CheckpointFunction.backward",),
        wrapper=checkpoints.reentrant_backward,
        why=_CHECKPOINT_BARRIER,
    ),
    Wrap(
        targets=("torch.utils.checkpoint:_checkpoint_without_reentrant_generator",),
        wrapper=checkpoints.non_reentrant,
        why=_CHECKPOINT_BARRIER,
        versions=torch_versions.WITHOUT_CHECKPOINT_IMPL,
    ),
    Wrap(
        targets=("torch.utils.checkpoint:_checkpoint_without_reentrant_generator_impl",),
        wrapper=checkpoints.non_reentrant,
        why=_CHECKPOINT_BARRIER,
        versions=torch_versions.WITH_CHECKPOINT_IMPL,
    ),
    Wrap(
        targets=("torch.utils.checkpoint:DefaultDeviceType.get_device_type",),
        wrapper=checkpoints.default_device_type,
        why="A checkpoint with no positional argument on a device would lose the xla autocast settings.",
    ),
    Wrap(
        targets=("torch.autograd.graph:save_on_cpu.__init__",),
        wrapper=saved_tensors.offload_xla_tensors,
        why="Offloads xla tensors within the step's program, which a copy to the CPU would end.",
    ),
    Wrap(
        targets=("torch._functorch.utils:unwrap_dead_wrappers",),
        wrapper=trace.lift_function_arguments,
        why="Shows a trace the arguments of `autograd.Function.apply`, which no mode sees.",
        when=Milestone.FIRST_TRACE,
    ),
    # Mixed precision.
    Wrap(
        targets=("torch:autocast.__enter__",),
        wrapper=cuda_autocast.enter,
        why='Makes `torch.autocast("cuda")`, which Accelerate enters on a GPU, hold for xla tensors too.',
        when=Milestone.FIRST_USE_OF_GPU,
    ),
    Wrap(
        targets=("torch:autocast.__exit__",),
        wrapper=cuda_autocast.leave,
        why="Undoes that.",
        when=Milestone.FIRST_USE_OF_GPU,
    ),
    Wrap(
        targets=("torch.cuda:is_bf16_supported",),
        wrapper=cuda_autocast.is_bf16_supported,
        why="A build of PyTorch without CUDA would refuse that block in bfloat16.",
        when=Milestone.FIRST_USE_OF_GPU,
    ),
    # Optimizers.
    Wrap(
        targets=(
            "torch.utils._foreach_utils:_get_foreach_kernels_supported_devices",
            "torch.utils._foreach_utils:_get_fused_kernels_supported_devices",
            "torch.optim.optimizer:_get_capturable_supported_devices",
        ),
        wrapper=optimizers.with_xla,
        why="Allows `foreach`, `fused` and `capturable` on the device.",
    ),
    Wrap(
        targets=("torch.optim.adam:adam",),
        wrapper=optimizers.fused_by_default,
        why="Records one operator for all float32 parameters on the device, unless the user chose a form.",
    ),
    Wrap(
        targets=("torch.optim:Optimizer._process_value_according_to_param_policy",),
        wrapper=optimizers.place_loaded_state,
        why="Keeps a loaded step count on the host, and shards other loaded state like its parameter.",
    ),
    Register(
        targets=(
            "torch.optim.optimizer:_global_optimizer_pre_hooks",
            "torch.optim.optimizer:_global_optimizer_post_hooks",
        ),
        register=unmarked_steps.watch_optimizers,
        why="Ends the steps of a loop without `sync`, and takes back the counts of a step that was refused.",
    ),
    # Sparse gradients.
    Register(
        targets=tuple(sparse_gradients.KERNELS),
        register=sparse_gradients.register,
        why="XLA kernels that give a dense gradient, and warn once, where a sparse one is asked for.",
    ),
    Wrap(
        targets=("torch.optim:SparseAdam.step",),
        wrapper=sparse_gradients.sparse_adam_step,
        why="It refuses the dense gradients of xla parameters. Their rows that are not all zero get its update.",
    ),
    # Storages and saving.
    Wrap(
        targets=_storage("__new__"),
        wrapper=storages.new,
        why='PyTorch refuses `device="xla"`.',
        when=Milestone.IMPORT,
    ),
    Wrap(targets=_storage("resize_"), wrapper=storages.resize, why="PyTorch refuses an xla storage."),
    Wrap(
        targets=_storage("_write_file"), wrapper=storages.read_on_host, why="Saves from a copy on the host."
    ),
    Wrap(
        targets=_storage("_set_from_file", "_byteswap"),
        wrapper=storages.change_on_host,
        why="Loads through a copy on the host.",
    ),
    Wrap(
        targets=_storage("share_memory_"),
        wrapper=storages.stay,
        why="Leaves an xla storage alone, as on CUDA.",
    ),
    Wrap(
        targets=_storage("__getitem__"),
        wrapper=storages.get_item,
        why="Raises for a slice of an xla storage, which would be made from its address.",
    ),
    Wrap(
        targets=_storage("_share_fd_cpu_", "_share_filename_cpu_"), wrapper=storages.refuse, why=_NO_ADDRESS
    ),
    Wrap(
        targets=_storage("_resize_with_addr_"),
        wrapper=storages.refuse,
        why=_NO_ADDRESS,
        versions=torch_versions.WITH_RESIZE_WITH_ADDR,
    ),
    Register(
        targets=("torch.serialization:_package_registry",),
        register=pickling.register_location,
        why="Saves and loads storages with the location `xla:N`.",
        when=Milestone.IMPORT,
    ),
    Wrap(
        targets=("torch:Tensor._reduce_ex_internal",),
        wrapper=pickling.reduce,
        why="PyTorch would save an xla tensor without its storage, which unties shared weights.",
    ),
    Wrap(targets=("torch:Tensor.__deepcopy__",), wrapper=pickling.deepcopy, why="The same for copies."),
    Register(
        targets=("multiprocessing.reduction:ForkingPickler._extra_reducers",),
        register=pickling.register_for_other_processes,
        why="Sends another process a copy of an xla storage, since its memory cannot be shared.",
    ),
    # `torch.compile` and higher-order operators.
    WrapIfImported(
        targets=("torch._inductor.compile_fx:compile_fx",),
        after="torch._inductor.compile_fx",
        wrapper=inductor.compile_xla_graphs_here,
        why="Takes graphs on the device from the default backend, which has no code generator for them.",
    ),
    WrapIfImported(
        targets=("torch._dynamo.decorators:mark_dynamic", "torch._dynamo.decorators:maybe_mark_dynamic"),
        after="torch._dynamo.decorators",
        wrapper=dynamic_marks.mark_on_device_too,
        why="Has an xla tensor's dimension padded to buckets from its first graph on.",
    ),
    Wrap(
        targets=("torch._subclasses.fake_tensor:_is_indexed_device_type",),
        wrapper=fake_tensors.xla_is_indexed,
        why="Fake tensors would take `xla` and `xla:0` for two devices.",
        when=Milestone.IMPORT,
        versions=torch_versions.WITH_INDEXED_DEVICE_TYPES,
    ),
    Wrap(
        targets=("torch._subclasses.fake_tensor:FakeTensor.__new__",),
        wrapper=fake_tensors.with_an_index,
        why="The same.",
        when=Milestone.IMPORT,
        versions=torch_versions.WITHOUT_INDEXED_DEVICE_TYPES,
    ),
    Register(
        targets=(
            "torch._ops:_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS",
            "torch._ops:_higher_order_ops",
        ),
        register=higher_order.let_autocast_fall_through,
        why="Higher-order operators have no kernel for the xla autocast key.",
        when=Milestone.IMPORT,
    ),
    Register(
        targets=("torch._higher_order_ops.while_loop:while_loop_op",),
        register=higher_order.register_while_loop,
        why="Makes `while_loop` on the device a loop of the program.",
        when=Milestone.IMPORT,
    ),
    Wrap(
        targets=("torch._prims.rng_prims:get_device",),
        wrapper=higher_order.xla_as_cpu,
        why="Lets a checkpoint with random operators on the device be traced by `torch.compile`.",
    ),
    Register(
        targets=(
            "torch._prims.rng_prims:run_and_save_rng_state",
            "torch._prims.rng_prims:run_with_rng_state",
        ),
        register=higher_order.register_rng_state,
        why="Saves and restores the device's generator when such a checkpoint runs.",
    ),
    # Attention.
    WrapIfImported(
        targets=("torch.nn.attention.flex_attention:_validate_device",),
        after="torch.nn.attention.flex_attention",
        wrapper=flex.check_operands,
        why="`flex_attention` knows a fixed list of device types.",
    ),
    Register(
        targets=(
            "torch._higher_order_ops.flex_attention:flex_attention",
            "torch._higher_order_ops.flex_attention:flex_attention_backward",
        ),
        register=flex.register,
        why="XLA kernels that loop over tiles of the scores. PyTorch's hold them all.",
    ),
    Wrap(
        targets=("torch._higher_order_ops.flex_attention:create_fw_bw_graph",),
        wrapper=flex.keep_joint_graph,
        why="Traces a score function's gradient once for xla tensors, and hides that from a checkpoint.",
    ),
    Register(
        targets=tuple(varlen.KERNELS),
        register=varlen.register,
        why="XLA kernels for `varlen_attn`. PyTorch has only CUDA's.",
    ),
    Register(
        targets=(varlen.IN_PLACE,),
        register=varlen.register_in_place,
        why="The same for `varlen_attn_out`.",
        versions=torch_versions.WITH_VARLEN_ATTN_OUT,
    ),
    WrapIfImported(
        targets=("torch.nested._internal.sdpa:jagged_scaled_dot_product_attention",),
        after="torch.nested._internal.sdpa",
        wrapper=jagged.attention,
        why="Off CUDA, attention over jagged tensors reads their lengths, and cannot be causal.",
    ),
    # Captured steps.
    Wrap(
        targets=("torch.nn:Module.train",),
        wrapper=host_state.count_change_of_mode,
        why="A captured step runs its code again after a module has changed its mode.",
        when=Milestone.FIRST_CAPTURE,
    ),
    Wrap(
        targets=(
            "torch.optim.lr_scheduler:LRScheduler.step",
            "torch.optim.lr_scheduler:SequentialLR.step",
            "torch.optim.lr_scheduler:CosineAnnealingWarmRestarts.step",
        ),
        wrapper=host_state.note_schedule,
        why="A step that advances a scheduler is not captured, since the schedule would stop.",
        when=Milestone.FIRST_CAPTURE,
    ),
    # Profiling.
    Wrap(
        targets=("torch.autograd.profiler:profile._start_trace",),
        wrapper=torch_profiler.start,
        why="Starts collecting the device's spans. A profile may begin before the device's first use.",
        when=Milestone.IMPORT,
    ),
    Wrap(
        targets=("torch.autograd.profiler:profile.__exit__",),
        wrapper=torch_profiler.stop,
        why="Stops collecting them.",
        when=Milestone.IMPORT,
    ),
    Wrap(
        targets=("torch.autograd.profiler:profile._ensure_function_events",),
        wrapper=torch_profiler.with_device_time,
        why="Gives the operators and modules their time on the device.",
        when=Milestone.IMPORT,
    ),
    Wrap(
        targets=("torch.autograd.profiler:profile.export_chrome_trace",),
        wrapper=torch_profiler.export,
        why="Adds them to the trace, if there are any.",
        when=Milestone.IMPORT,
    ),
    # Replicas and sharded training.
    Wrap(
        targets=("torch.distributed.distributed_c10d:batch_isend_irecv",),
        wrapper=point_to_point.sends_first,
        why="In an `xla` group, ranks that all list a receive first would wait for each other.",
    ),
    Wrap(
        targets=("torch.nn:SyncBatchNorm.forward",),
        wrapper=sync_batch_norm.forward,
        why="PyTorch's refuses the device, and would read the ranks' batch sizes in every step.",
    ),
    Wrap(
        targets=("torch.autograd.graph:_engine_run_backward",),
        wrapper=sharded_gradients.run_backward,
        why="Gives each gradient the sharding of its parameter.",
        when=Milestone.FIRST_SHARDING,
    ),
    Wrap(
        targets=("torch.nn.utils.clip_grad:_get_total_norm",),
        wrapper=sharded_parameters.total_norm,
        why="`clip_grad_norm_` would take the norm of one rank's shards alone.",
        when=Milestone.FIRST_FSDP_SHARD,
    ),
    Register(
        targets=("jax._src.state.discharge:_discharge_rules",),
        register=pallas_interpreter.accept_constant_indices,
        why="Pallas's interpreter raises for a masked load or store at a constant index. Only if the job imports it.",
    ),
    Register(
        targets=(f"{torchao_int4.MODULE}:Int4OpaqueTensor",),
        register=torchao_int4.accept_xla,
        why="Its linear layer with packed int4 weights refuses any device but the CPU.",
    ),
    *distributed_table.PATCHES,
    *hf_table.PATCHES,
)

OPT_INS = (
    OptIn(
        module="torch_xla.distributed.xla_backend",
        targets=("torch.distributed:Backend", "torch.distributed.rendezvous:_rendezvous_handlers"),
        why="The process group `xla`, and the rendezvous `xla://`.",
    ),
    OptIn(
        module="torch_xla.experimental.quantized",
        targets=(
            "quantized_decomposed::quantize_per_channel",
            "quantized_decomposed::dequantize_per_channel",
        ),
        why="XLA kernels for these operators.",
    ),
)


def install() -> None:
    for patch in PATCHES:
        if patch.versions.include_installed:
            patch.when.then(patch.apply)
    Milestone.IMPORT.reach()
