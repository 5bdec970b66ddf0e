"""Every way of training on several ranks reaches the weights of one process on the whole batch."""

import copy
import functools
import gc

import pytest
import torch
import torch.distributed as dist
from on_ranks import on_ranks
from support import compiles, executions, to_cpu
from torch import nn
from torch.testing import assert_close

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend
from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel, wrap
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

STEPS, MAX_NORM = 4, 0.1
OPTIONS = {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.01}


class Block(nn.Linear):
    def forward(self, x, gain=1):
        return x + super().forward(x).tanh() * gain


class Net(nn.Module):
    """Sizes that no number of ranks divides, a tied weight, a frozen one, a 0-d one and a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.last = Block(5, 5), Block(5, 5)
        self.last.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("target", torch.randn(5))

    def forward(self, x):
        return {"loss": (self.last(self.first(x), gain=self.gain) - self.target).square().mean()}


def batches():
    return torch.randn(STEPS, 8, 5, generator=torch.Generator().manual_seed(1))


def trained_alone(model):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), **OPTIONS)
    for batch in batches():
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
    return model.state_dict()


def train(model, optimizer, rank, size, clip, steps=range(STEPS)):
    """Returns how many programs the last step ran and compiled."""
    for step in steps:
        before = executions(), compiles()
        optimizer.zero_grad()
        model(batches()[step].chunk(size)[rank].to("xla"))["loss"].backward()
        clip()
        optimizer.step()
        torch_xla.sync()
    return executions() - before[0], compiles() - before[1]


@on_ranks(2, slow_sizes=[4])
def test_data_parallel(rank, size):
    model = Net()
    expected = trained_alone(model)
    optimizer = torch.optim.SGD(model.to("xla").parameters(), **OPTIONS)

    def average_and_clip():
        xm.reduce_gradients(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)

    assert train(model, optimizer, rank, size, average_and_clip) == (1, 0)
    assert_close(to_cpu(model.state_dict()), expected)


@on_ranks(2)
def test_optimizer_step_averages_the_gradients(rank, size):
    weight = nn.Parameter(torch.zeros(1, device="xla"))
    (weight * (rank + 1)).sum().backward()
    xm.optimizer_step(torch.optim.SGD([weight], lr=1))
    assert weight.item() == -1.5


@on_ranks(2, slow_sizes=[4])
def test_distributed_data_parallel(rank, size):
    dist.init_process_group("xla", init_method="xla://")
    for options in ({}, {"gradient_as_bucket_view": True}):
        model = Net()
        expected = trained_alone(model)
        model.gain.data += rank  # Undone by the broadcast from rank 0.
        wrapped = nn.parallel.DistributedDataParallel(model.to("xla"), **options)
        clip = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()), MAX_NORM)
        assert train(wrapped, torch.optim.SGD(model.parameters(), **OPTIONS), rank, size, clip) == (1, 0)
        assert_close(to_cpu(model.state_dict()), expected)
    dist.destroy_process_group()


@on_ranks(2, slow_sizes=[4])
def test_zero_also_across_a_save_and_a_load(rank, size, folder):
    model = Net()
    expected = trained_alone(model)
    make = functools.partial(
        ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD, max_norm=MAX_NORM, **OPTIONS
    )
    optimizer = make(model.to("xla").parameters())
    train(model, optimizer, rank, size, lambda: None, steps=[0])
    assert optimizer.state_dict()["base_state"][1]["momentum_buffer"].numel() == -(-25 // size)
    xm.save([model.state_dict(), optimizer.state_dict()], folder / f"zero-{rank}", master_only=False)

    model = Net().to("xla")
    optimizer = make(model.parameters(), use_grad_acc_hook=True, bucket_cap_mb_all_gather=1e-5)
    for part, state in zip((model, optimizer), torch.load(folder / f"zero-{rank}"), strict=True):
        part.load_state_dict(state)
    assert train(model, optimizer, rank, size, lambda: None, steps=range(1, STEPS)) == (1, 0)
    assert_close(to_cpu(model.state_dict()), expected)
    xm.rendezvous("saved")
    with pytest.raises(ValueError, match="layout"):
        optimizer.load_state_dict(torch.load(folder / f"zero-{(rank + 1) % size}")[1])


def check_fsdp(rank, size, folder, **options):
    model = Net()
    expected = trained_alone(model)
    sharded = XlaFullyShardedDataParallel(model, **options)
    assert sharded.module.module is model
    optimizer = torch.optim.SGD(sharded.parameters(), **OPTIONS)
    assert train(sharded, optimizer, rank, size, lambda: sharded.clip_grad_norm_(MAX_NORM)) == (1, 0)
    checkpoint = {"model": sharded.state_dict(), "shard_metadata": sharded.get_shard_metadata()}
    xm.save(checkpoint, folder / f"run[1]-{rank}.pth", master_only=False)
    xm.rendezvous("saved")
    state, path = fsdp.consolidate_sharded_model_checkpoints(folder / "run[1]", save_model=rank == 0)
    assert_close(torch.load(path)["model"] if rank == 0 else state, expected)
    xm.rendezvous("read")
    return sharded


BY_BLOCK = functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block})


@on_ranks(2, slow_sizes=[4])
def test_fsdp_of_the_whole_model(rank, size, folder):
    check_fsdp(rank, size, folder, shard_param_on_dim_0=True, disable_reshard_on_root=False)
    with pytest.raises(ValueError, match=rf"one file for each of {size} ranks.*has the ranks \[1\]"):
        fsdp.consolidate_sharded_model_checkpoints(folder / "run[1]", "-1.pth")


@on_ranks(2, slow_sizes=[4])
def test_fsdp_by_policy_with_checkpointing(rank, size, folder):
    def checkpointed(module, **options):
        return XlaFullyShardedDataParallel(fsdp.checkpoint_module(module), **options)

    sharded = check_fsdp(rank, size, folder, auto_wrap_policy=BY_BLOCK, auto_wrapper_callable=checkpointed)
    assert isinstance(sharded.first, XlaFullyShardedDataParallel)


@on_ranks(2)
def test_fsdp_survives_the_averaging_and_clipping_of_replicated_training(rank, size):
    model = Net()
    expected = trained_alone(model)
    sharded = XlaFullyShardedDataParallel(model)
    optimizer = torch.optim.SGD(sharded.parameters(), **OPTIONS)

    def average_and_clip():
        xm.reduce_gradients(optimizer)
        nn.utils.clip_grad_norm_(sharded.parameters(), MAX_NORM)

    train(sharded, optimizer, rank, size, average_and_clip)
    states = xm.mesh_reduce("states", sharded.state_dict(), list)
    assert_close(fsdp.consolidate_sharded_state_dicts(states, sharded.get_shard_metadata()), expected)


@on_ranks(2)
def test_fsdp_computes_in_another_dtype_and_keeps_its_own(rank, size):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    expected = copy.deepcopy(layer).bfloat16()(x.bfloat16())
    sharded = XlaFullyShardedDataParallel(layer, compute_dtype=torch.bfloat16)
    y = sharded(x.to("xla"))
    y.sum().backward()
    assert_close(y.cpu(), expected)
    assert_close(layer.bias.grad.cpu(), torch.tensor([[2.0, 2], [2.0, 0]][rank]))


@on_ranks(4)
def test_fsdp_holds_a_quarter_of_the_parameters_and_optimizer_state(rank, size):
    def bytes_held(prepare):
        gc.collect()
        before = xm.get_memory_info()["bytes_used"]
        model = prepare(nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(2))))
        optimizer = torch.optim.AdamW(model.parameters())
        loss = model(torch.ones(1, 256, device="xla")).sum()
        loss.backward()
        optimizer.step()
        torch_xla.sync(wait=True)
        return xm.get_memory_info()["bytes_used"] - before

    policy = functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=1000)
    whole = 4 * 2 * 256 * 256 * 4  # Weights, gradients and two moments.
    assert bytes_held(lambda model: model.to("xla")) == pytest.approx(whole, rel=0.01)
    assert bytes_held(
        lambda model: XlaFullyShardedDataParallel(model, auto_wrap_policy=policy)
    ) == pytest.approx(whole / 4, rel=0.01)
