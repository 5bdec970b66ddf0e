"""PyTorch's own `DTensor`, `fully_shard`, `parallelize_module`, checkpoints and pipelines, on several ranks."""

import copy
import functools
import socket
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from absent_gpu import cuda_compiler_installed
from decoder import (
    WIDTH,
    Decoder,
    assert_same_weights,
    assert_trains_as_on_cpu,
    backward,
    batches,
    loss_of,
    one_known_program,
    shard_fully,
    split_tensors,
    whole,
)
from on_ranks import on_ranks
from support import environment, executions
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing import assert_close

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr

# With the usual epsilon, the rounding of a gradient near zero decides the sign of a whole step.
adamw = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3)


def slowly_on(*sizes):
    return on_ranks(slow_sizes=sizes)


def line():
    return init_device_mesh("xla", (xr.world_size(),))


def grid(*names):
    return init_device_mesh("xla", (2, 2), mesh_dim_names=names)


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.2)


def backward_with_split_scores(model, batch):
    with loss_parallel():
        backward(model, batch)


@on_ranks(2, slow_sizes=(3,))
def test_a_tensor_goes_from_each_placement_to_each_other(rank, size):
    mesh, tensor = line(), torch.randn(5, 7)
    for source in Shard(0), Shard(1), Replicate():
        distributed = distribute_tensor(tensor, mesh, [source])
        assert type(distributed) is DTensor and distributed.to_local().device.type == "xla"
        for target in Shard(0), Shard(1), Replicate():
            expected = tensor.chunk(size, target.dim)[rank] if target.is_shard() else tensor
            assert_close(distributed.redistribute(mesh, [target]).to_local().cpu(), expected)
    terms = DTensor.from_local(tensor * (rank + 1), mesh, [Partial()])
    assert_close(whole(terms.redistribute(mesh, [Shard(1)])), tensor * sum(range(size + 1)))
    assert not xr.is_spmd() and met.executed_fallback_ops() == []


@on_ranks(2)
def test_a_norm_is_that_of_the_whole(rank, size):
    tensor = torch.randn(5, 4)
    rows = distribute_tensor(tensor, line(), [Shard(0)])
    for options in {}, {"p": 1}, {"dim": 0, "keepdim": True}, {"p": torch.inf, "dim": 1}:
        assert_close(whole(rows.norm(**options)), tensor.norm(**options))


@on_ranks(2)
def test_the_source_rank_is_kept_to(rank, size):
    own = torch.full((2,), float(rank))
    for source, expected in (0, [0, 0]), (1, [1, 1]), (None, [0, 1]):
        assert whole(distribute_tensor(own, line(), [Shard(0)], src_data_rank=source)).tolist() == expected


@on_ranks(2)
def test_mistakes_are_named(rank, size):
    with pytest.raises(RuntimeError, match="4 entries, but the job has 2 ranks"):
        grid("x", "y")
    with pytest.raises(TypeError, match="a DTensor has collectives of its own"):
        xm.all_reduce("sum", distribute_tensor(torch.ones(2), line()))


@on_ranks(2, slow_sizes=(3,))
def test_fully_shard_trains_with_adamw_and_clipping(rank, size):
    part = (rank, size) if size == 2 else (0, 1)
    model = assert_trains_as_on_cpu(
        lambda model: shard_fully(model, line()), part, adamw, after_backward=clip
    )
    assert len(model.head.weight.to_local()) == len(torch.empty(23).chunk(size)[rank])


@slowly_on(2)
def test_sequences_and_the_loss_are_split(rank, size):
    assert_trains_as_on_cpu(
        lambda model: split_tensors(model, line(), by_sequence=True),
        find_gradients=backward_with_split_scores,
    )


@on_ranks(2)
def test_a_checkpoint_is_saved_while_training_goes_on_and_loads_in_other_layouts(rank, size, folder):
    expected = Decoder()
    model = shard_fully(copy.deepcopy(expected), line())
    saving = dcp.async_save(states.get_model_state_dict(model), checkpoint_id=folder / "async")
    model.head.weight.detach().zero_()
    while True:
        is_done = torch.tensor(int(saving.done())).to("xla")
        dist.all_reduce(is_done, dist.ReduceOp.MIN)
        if is_done.item():
            break
    saving.result()
    for loaded in split_tensors(Decoder().to("xla"), line()), Decoder():
        state = states.get_model_state_dict(loaded)
        dcp.load(state, checkpoint_id=folder / "async")
        states.set_model_state_dict(loaded, state)
        assert_same_weights(loaded, expected)


@on_ranks(2)
def test_random_shards_differ_and_replicas_agree_without_a_read(rank, size):
    mesh = line()
    rows, copies = (distribute_tensor(torch.ones(4, 64), mesh, [each]) for each in (Shard(0), Replicate()))
    torch.rand_like(rows)
    torch_xla.sync(wait=True)
    before = executions()
    drawn = [nn.functional.dropout(rows), rows.normal_(), copies.uniform_(), torch.rand_like(copies)]
    assert executions() == before
    gathered = [xm.all_gather(each.to_local()).cpu().chunk(2) for each in drawn]
    assert [torch.equal(*pair) for pair in gathered] == [False, False, True, True]
    assert not torch.equal(gathered[2][0], gathered[3][0])


@slowly_on(2)
def test_attention_keeps_the_batch_and_the_heads_split(rank, size):
    mesh, attend = line(), nn.functional.scaled_dot_product_attention
    compiled = torch.compile(lambda *args, **options: attend(*args, **options), fullgraph=True)
    for function, length, dim, mask_shape, options in [
        (attend, 32, 1, None, {"is_causal": True, "enable_gqa": True}),
        (attend, 4, 0, None, {"is_causal": True, "enable_gqa": True}),
        (attend, 4, 1, (4, 4), {}),
        (attend, 4, 1, (4, 1, 4), {}),
        (attend, 4, 2, None, {"is_causal": True}),
        (compiled, 4, 1, None, {"is_causal": True}),
    ]:
        shared_heads = 2 if "enable_gqa" in options else 4
        plain = [
            torch.randn(2, heads, length, 16, requires_grad=True) for heads in (4, shared_heads, shared_heads)
        ]
        split = [distribute_tensor(each.detach().requires_grad_(), mesh, [Shard(dim)]) for each in plain]
        if mask_shape:
            plain.append(torch.randn(mask_shape, requires_grad=True))
            split.append(plain[-1].detach().to("xla").requires_grad_())
        actual, expected = function(*split, **options), attend(*plain, **options)
        assert actual.placements == (Shard(dim) if dim < 2 else Replicate(),)
        for each in actual, expected:
            each.square().mean().backward()
        assert_close(
            [whole(actual), *(whole(each.grad) for each in split)], [expected, *(each.grad for each in plain)]
        )
    ones = distribute_tensor(torch.ones(1, 2, 16, 4), mesh, [Shard(1)])
    with torch.inference_mode():
        assert_close(whole(attend(ones, ones, ones, is_causal=True)), torch.ones(1, 2, 16, 4))
    assert not torch.equal(*whole(attend(ones, ones, ones, dropout_p=0.5))[0])


@slowly_on(2)
def test_rows_and_columns_are_split(rank, size):
    assert_trains_as_on_cpu(lambda model: split_tensors(model.to("xla"), line()), optimizer=adamw)


@slowly_on(2)
def test_each_form_of_an_optimizer_updates_shards(rank, size):
    for form in {"foreach": True}, {"fused": True}, {"foreach": False}:
        optimizer = functools.partial(adamw, **form)
        assert_trains_as_on_cpu(lambda model: shard_fully(model, line()), (rank, size), optimizer)


@slowly_on(2)
def test_the_options_of_fully_shard(rank, size):
    def by_columns(parameter):
        return Shard(1) if parameter.dim() == 2 else None

    for options in {"reshard_after_forward": False}, {"shard_placement_fn": by_columns}, {"mesh": None}:
        shard = functools.partial(shard_fully, **{"mesh": line(), **options})
        assert assert_trains_as_on_cpu(shard, (rank, size), depth=2).head.weight.device.type == "xla"


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch refuses it")
@slowly_on(2)
def test_a_parameters_columns_need_not_divide(rank, size):
    expected, x = nn.Linear(5, 2, bias=False), torch.randn(4, 5)
    model = fully_shard(copy.deepcopy(expected), mesh=line(), shard_placement_fn=lambda _: Shard(1))
    assert_close(model(x).cpu(), expected(x))


@slowly_on(2)
def test_parameters_stay_on_the_cpu_when_offloaded(rank, size):
    expected, [batch] = Decoder(), batches(1)
    model = shard_fully(copy.deepcopy(expected), line(), offload_policy=CPUOffloadPolicy())
    backward(expected, batch)
    backward(model, batch.to("xla"))
    assert_close(model.head.weight.grad.to_local(), expected.head.weight.grad.chunk(size)[rank])


@slowly_on(2)
def test_a_rank_may_have_none_of_a_parameter_and_inputs_follow_the_model(rank, size):
    expected, x = nn.Linear(3, 1), torch.randn(4, 3)
    model = fully_shard(copy.deepcopy(expected), mesh=line())
    for each in expected, model:
        each(x).square().mean().backward()
        clip(each)
        xm.optimizer_step(adamw(each.parameters())) if each is model else adamw(each.parameters()).step()
    assert_same_weights(model, expected)


@slowly_on(2)
def test_gradients_accumulate_with_and_without_communication(rank, size):
    def accumulate(communicates, model, batch):
        for module in *model.blocks, model:
            module.set_gradient_divide_factor(2 * size)
        for index, half in enumerate(batch.chunk(2)):
            model.set_requires_gradient_sync(communicates or index == 1)
            backward(model, half)

    for communicates in True, False:
        find = functools.partial(accumulate, communicates)
        assert_trains_as_on_cpu(lambda model: shard_fully(model, line()), (rank, size), find_gradients=find)


@slowly_on(2)
def test_blocks_are_checkpointed_and_compiled(rank, size):
    def parallelize(wrap, model):
        model.blocks = nn.Sequential(*map(wrap, model.blocks))
        return shard_fully(model, line())

    for wrap in checkpoint_wrapper, torch.compile:
        assert_trains_as_on_cpu(functools.partial(parallelize, wrap), (rank, size), depth=2)


@slowly_on(2)
def test_split_layers_are_checkpointed_and_compiled(rank, size):
    def parallelize(wrap, model):
        split_tensors(model, line(), by_sequence=True)
        model.blocks = nn.Sequential(*map(wrap, model.blocks))
        return model

    for wrap in checkpoint_wrapper, functools.partial(torch.compile, fullgraph=True):
        assert_trains_as_on_cpu(
            functools.partial(parallelize, wrap), find_gradients=backward_with_split_scores
        )


@slowly_on(2)
def test_mixed_precision_computes_as_a_narrow_model_and_keeps_wide_gradients(rank, size):
    plain, [batch] = Decoder(), batches(1).to("xla")
    narrow = copy.deepcopy(plain).to("xla", torch.bfloat16)
    if torch.__version__ >= "2.16":  # From then on, FSDP keeps autograd from rounding a wider gradient.
        for parameter in narrow.parameters():
            parameter.grad_dtype = torch.float32
    model = shard_fully(plain, line(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for each in narrow, model:
        backward(each, batch.chunk(size)[rank])
    for actual, expected in zip(model.parameters(), narrow.parameters(), strict=True):
        assert actual.dtype == actual.grad.dtype == torch.float32
        assert_close(whole(actual.grad), xm.all_reduce("sum", expected.grad.float(), 1 / size).cpu())


@slowly_on(2)
def test_a_model_from_the_meta_device_is_initialized_or_loaded_in_shards(rank, size):
    with torch.device("meta"):
        model = Decoder()
    shard_fully(model, line()).to_empty(device="xla")
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    weight = whole(model.blocks[0].up.weight)
    assert weight.unique().numel() == weight.numel() and weight.abs().max() <= WIDTH**-0.5

    expected, [batch] = Decoder(), batches(1)
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, expected.state_dict() if rank == 0 else {}, options=options)
    assert_close(loss_of(model, batch.to("xla")).cpu(), loss_of(expected, batch))
    gathered = states.get_model_state_dict(
        model, options=states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    )
    assert_close(gathered, expected.state_dict() if rank == 0 else {})


@slowly_on(2)
def test_a_dtensor_is_copied_and_pickled(rank, size, folder):
    tensor = torch.randn(5, 3)
    distributed = distribute_tensor(tensor, line(), [Shard(0)])
    torch.save(distributed, folder / f"{rank}.pt")
    for copied in copy.deepcopy(distributed), torch.load(folder / f"{rank}.pt"):
        assert copied.placements == (Shard(0),) and copied.device.type == "xla"
        assert_close(whole(copied), tensor)


@slowly_on(2)
def test_pytorchs_first_fsdp(rank, size):
    for keeps_parameters in False, True:
        expected = Decoder(2)
        model = FullyShardedDataParallel(
            copy.deepcopy(expected),
            auto_wrap_policy=torch.distributed.fsdp.wrap.ModuleWrapPolicy([type(expected.blocks[0])]),
            process_group=line().get_group(),
            device_id=torch_xla.device(),
            use_orig_params=keeps_parameters,
            sync_module_states=True,
        )
        optimizers = adamw(expected.parameters()), adamw(model.parameters())

        def step(batch, expected=expected, model=model, optimizers=optimizers):
            backward(expected, batch)
            clip(expected)
            backward(model, batch.chunk(size)[rank].to("xla"))
            model.clip_grad_norm_(0.2)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        *first, last = batches(5)
        for batch in first:
            step(batch)
            torch_xla.sync(wait=True)
        with one_known_program():
            step(last)
        assert_close(model.state_dict(), expected.state_dict(), check_device=False)


@slowly_on(2, 4)
def test_a_pipeline_runs_one_forward_and_one_backward(rank, size):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))
    mesh = init_device_mesh("xla", (2, size // 2), mesh_dim_names=("pp", "dp"))
    index, part = mesh.get_coordinate()
    own = copy.deepcopy(layers[index]).to("xla")
    if size > 2:
        fully_shard(own, mesh=mesh["dp"])
    stage = PipelineStage(own, index, 2, torch_xla.device(), group=mesh.get_group("pp"))
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    optimizers = adamw(layers.parameters()), adamw(own.parameters())

    def step(x, y):
        nn.functional.mse_loss(layers(x), y).backward()
        x, y = (each.chunk(size // 2)[part].to("xla") for each in (x, y))
        schedule.step(x) if index == 0 else schedule.step(target=y)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    *first, last = torch.randn(5, 2, 16, 8)
    for batch in first:
        step(*batch)
        torch_xla.sync(wait=True)
    if met.counter_value("PointToPointThroughHost"):
        step(*last)
    else:
        with one_known_program():
            step(*last)
    assert_same_weights(own, layers[index])


@slowly_on(2)
def test_a_gpu_would_keep_only_a_few_gathered_layers(rank, size):
    with torch.device("meta"):
        layers = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(16)))
    for module in *layers, layers:
        fully_shard(module, mesh=line())
    optimizer = torch.optim.SGD(layers.to_empty(device="xla").parameters())

    def step(batch):
        layers(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with cuda_compiler_installed():
        plan = torch_xla.plan(step, torch.ones(8, 1024), target="h100", devices=size)
    # The shards of the gradients may take the room of 8 layers.
    assert plan.temporary_bytes < (8 + 5) * layers[0].weight.nbytes


@slowly_on(2)
def test_context_parallelism_is_refused(rank, size):
    buffers = [torch.ones(1, 1, 8, 4, device="xla")]
    with pytest.raises(NotImplementedError, match="context parallelism"):
        context_parallel(line(), buffers=buffers, buffer_seq_dims=[2]).__enter__()


@slowly_on(4)
def test_shards_are_replicated_along_a_second_axis(rank, size):
    assert_trains_as_on_cpu(lambda model: shard_fully(model, grid("replicas", "shards")), (rank, size))
    assert_trains_as_on_cpu(lambda model: shard_fully(model, line(), reshard_after_forward=2), (rank, size))


@slowly_on(4)
def test_both_kinds_compose_and_resume_on_another_mesh(rank, size, folder):
    mesh = grid("dp", "tp")

    def parallelize(model):
        return shard_fully(split_tensors(model, mesh["tp"], by_sequence=True), mesh["dp"])

    part = mesh["dp"].get_local_rank(), 2
    assert_trains_as_on_cpu(parallelize, part, adamw, backward_with_split_scores)

    expected, (first, second) = Decoder(), batches(2)
    saved, resumed = parallelize(copy.deepcopy(expected)), shard_fully(Decoder(), line())
    optimizers = {each: adamw(each.parameters()) for each in (expected, saved, resumed)}

    def step(model, batch, find=backward):
        find(model, batch.to(model.head.weight.device))
        optimizers[model].step()
        optimizers[model].zero_grad()

    def state_of(model):
        return dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizers[model]), strict=True))

    step(saved, first, backward_with_split_scores)
    dcp.save(state_of(saved), checkpoint_id=folder / "both")
    dcp.load(state := state_of(resumed), checkpoint_id=folder / "both")
    states.set_state_dict(
        resumed, optimizers[resumed], model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    step(resumed, second)
    for batch in first, second:
        step(expected, batch)
    assert_same_weights(resumed, expected)


@slowly_on(4)
def test_a_mesh_has_xla_groups_when_the_default_group_is_gloos(rank, size):
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("gloo", init_method="xla://")
    mesh = init_device_mesh("xla", (4,), mesh_dim_names=("all",))._unflatten(0, (2, 2), ("x", "y"))
    terms = DTensor.from_local(torch.tensor([float(rank)]), mesh["y"], [Partial()])
    assert whole(terms).item() == [1, 5][rank // 2]
    assert dist.get_backend(init_device_mesh("cpu", (4,)).get_group()) == "gloo"


@pytest.mark.slow
def test_under_torchrun_the_mesh_may_come_before_pytorchs_modules(tmp_path):
    script = """
        import torch, torch_xla

        mesh = torch.distributed.init_device_mesh("xla", (2,))
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard, distribute_tensor

        layer = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
        layer(torch.ones(3, 4)).sum().backward()
        assert layer.bias.grad.norm(1).full_tensor().item() == 12
        heads = distribute_tensor(torch.ones(1, 2, 4, 4), mesh, [Shard(1)])
        attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        torch.testing.assert_close(attended.to_local().cpu(), torch.ones(1, 1, 4, 4))
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    command = [sys.executable, "-m", "torch.distributed.run", *options, tmp_path / "job.py"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
