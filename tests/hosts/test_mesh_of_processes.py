"""One program over the devices of several processes gives what one process gives."""

import copy
import hashlib

import pytest
import torch
import torch.nn.functional as F
from on_devices import assert_close, on_processes
from support import compiles, executions
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.experimental.scan import scan

SPECS = [(None, None), ("x", None), (None, "y"), ("y", "x"), (("x", "y"), None), (None, ("y", "x"))]


def square(order=range(4)):
    return xs.Mesh(order, (2, 2), ("x", "y"))


def sharded(tensor, *spec, mesh=None):
    return xs.mark_sharding(tensor.to("xla"), mesh or square(), spec).global_tensor


def own_devices():
    count = xr.addressable_runtime_device_count()
    return range(xr.process_index() * count, (xr.process_index() + 1) * count)


@on_processes
def test_the_processes_are_one_replica_with_all_the_devices():
    assert xr.process_count() * xr.addressable_runtime_device_count() == xr.global_runtime_device_count() == 4
    assert (xr.world_size(), xr.global_ordinal(), xr.global_device_count()) == (1, 0, 1)
    assert [each["name"] for each in xr.global_runtime_device_attributes()] == [f"CPU:{i}" for i in range(4)]
    assert xm.rendezvous("tag", b"%d" % xr.process_index()) == [b"%d" % i for i in range(xr.process_count())]
    assert xm.mesh_reduce("tag", 3, sum) == 3
    assert xm.all_reduce("sum", torch.ones(2).to("xla")).tolist() == [1, 1]


@on_processes
def test_a_process_holds_only_its_shards_and_can_read_the_whole():
    whole = torch.randn(7, 5)
    for order in range(4), [2, 0, 3, 1]:
        for spec in SPECS:
            tensor = xs.wrap_if_sharded(sharded(whole, *spec, mesh=square(order)))
            shards = tensor.local_shards
            assert [shard.shard_device for shard in shards] == [f"CPU:{i}" for i in own_devices()]
            for shard in shards:
                indices = tuple(shard.indices) if isinstance(shard.indices, list) else ...
                assert torch.equal(shard.unpadded_data, whole[indices])
            assert torch.equal(tensor.cpu(), whole)


@on_processes
def test_each_process_writes_its_own_shards():
    tensor = xs.wrap_if_sharded(sharded(torch.zeros(4, 2), ("x", "y"), None))
    shards = tensor.local_shards
    for device, shard in zip(own_devices(), shards, strict=True):
        shard.data.fill_(device)
    tensor.load_local_shards_(shards)
    assert tensor.sum(1).tolist() == [0, 2, 4, 6]


@on_processes
def test_every_change_of_sharding_keeps_the_values():
    for dtype in torch.float32, torch.bfloat16, torch.bool:
        whole = (torch.randn(8, 12) * 3).to(dtype)
        moved = [
            xs.annotate_custom_sharding(sharded(whole, *before).clone(), square(), after)
            for before in SPECS
            for after in SPECS
        ]
        assert all(torch.equal(each.cpu(), whole) for each in moved)


@on_processes
def test_reductions_and_neighbours_cross_processes():
    def work(x, counts):
        found = x.sum(0), x.amax(), x.prod(0), counts.sum(), (counts > 1).all(0), (counts > 1).any(0)
        return *found, x.roll(1, 0), x[1:] - x[:-1], x.argmax(0), x.cumsum(0), (x * 1j).sum()

    x, counts = torch.randn(10, 6), torch.randint(9, (10, 6))
    for mesh in square(), square([2, 0, 3, 1]):
        results = work(sharded(x, ("x", "y"), None, mesh=mesh), sharded(counts, "x", "y", mesh=mesh))
        for actual, expected in zip(results, work(x, counts), strict=True):
            assert_close(actual, expected)


@on_processes
def test_collectives_run_inside_loops():
    def step(carry, weight):
        return (carry @ weight).tanh(), carry.sum()

    # Larger weights magnify rounding at each step, until PyTorch misses its own float64 result.
    start, weights = torch.randn(4, 8), torch.randn(5, 8, 8) / 8**0.5
    on_device = sharded(weights, None, "x", "y").requires_grad_()
    last, sums = scan(step, sharded(start, "x", None), on_device)
    (last.sum() + sums.sum()).backward()

    carry, total = start, 0
    for weight in weights.requires_grad_():
        carry, part = step(carry, weight)
        total += part
    (carry.sum() + total).backward()
    assert_close(on_device.grad, weights.grad)


@on_processes
def test_training_on_minibatches_is_one_program_a_step_and_reaches_the_cpus_weights():
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 5))
    on_device, line = copy.deepcopy(model).to("xla"), xs.get_1d_mesh("data")
    xs.mark_sharding(on_device[0].weight, line, ("data", None))
    xs.mark_sharding(on_device[3].weight, line, (None, "data"))
    batches = [{"x": torch.randn(8, 8), "y": torch.randint(5, (8,))} for _ in range(5)]
    own = [{k: v.chunk(xr.process_count())[xr.process_index()] for k, v in each.items()} for each in batches]
    loader = MpDeviceLoader(own, "xla", input_sharding=xs.ShardingSpec(line, ("data", None), minibatch=True))
    for each, source in (model, batches), (on_device, loader):
        optimizer = torch.optim.AdamW(each.parameters(), 0.01)
        for step, batch in enumerate(source):
            if step == 2:
                met.clear_all()
            optimizer.zero_grad()
            F.cross_entropy(each(batch["x"]), batch["y"]).backward()
            optimizer.step()
    assert (executions(), compiles(), met.executed_fallback_ops()) == (3, 0, [])
    for actual, expected in zip(on_device.parameters(), model.parameters(), strict=True):
        assert_close(actual, expected)


@on_processes
def test_processes_that_share_rows_of_a_minibatch_must_load_the_same():
    whole, spec = torch.randn(6, 3), xs.ShardingSpec(square(), ("y", "x"), minibatch=True)
    own = torch.cat([whole.chunk(2)[part] for part in sorted({device % 2 for device in own_devices()})])
    [batch] = xm.send_cpu_data_to_device(own, "xla", spec)
    assert torch.equal(batch.cpu(), whole)
    with pytest.raises(ValueError, match="share part 0 of the batch"):
        xm.send_cpu_data_to_device(own + xr.process_index(), "xla", spec)


@on_processes
def test_random_numbers_are_those_of_process_0_however_they_are_sharded():
    def draw(seed, spec):
        torch_xla.manual_seed(seed)
        noise = torch.randn(6, 8, device="xla") + F.dropout(sharded(torch.ones(6, 8), *spec))
        return xs.annotate_custom_sharding(noise, square(), spec).cpu()

    expected = draw(7, (None, None))
    assert torch.equal(draw(7, ("x", "y")), expected)
    assert torch.equal(draw(7 + xr.process_index(), ("y", None)), expected)
    assert len(set(xm.rendezvous("same", hashlib.sha256(expected.numpy()).digest()))) == 1


@on_processes
def test_one_process_may_read_a_replicated_result_and_keep_values_that_the_others_drop():
    whole = torch.randn(8, 4)
    x = sharded(whole, "x", "y")
    doubled = x * 2
    total = doubled.sum()
    kept = (x, doubled) if xr.process_index() == 1 else None
    del x, doubled
    torch_xla.sync()
    if kept:
        assert_close(total, (whole * 2).sum())
        for tensor, factor in zip(kept, (1, 2), strict=True):
            shard = xs.wrap_if_sharded(tensor).local_shards[0]
            assert torch.equal(shard.unpadded_data, whole[tuple(shard.indices)] * factor)


@on_processes
def test_a_difference_between_the_processes_is_named_in_each_and_loses_nothing():
    x, differs = sharded(torch.ones(4, 4), "x", None), xr.process_index() == 1
    cases = [
        (
            lambda: x.cos() if differs else x.sin(),
            r"0 has operator 0, aten::sin.*1 has operator 0, aten::cos",
        ),
        (lambda: torch.ones(3 + differs).to("xla") + 1, r"float32 \[3\].*process 1 has.*float32 \[4\]"),
        (lambda: x * (2 + differs), r"aten::mul.*other=2.*process 1 has.*other=3"),
        (
            lambda: sharded(torch.ones(4), "xy"[differs]).neg(),
            r"devices=\[2,2\]0,1,2,3.*devices=\[2,2\]0,2,1,3",
        ),
        (
            lambda: x.neg().exp() if differs else x.neg(),
            r"no further operator, but process 1 has .*aten::exp",
        ),
        (lambda: x if differs else x.neg(), r"a program to launch, but process 1 has a read of a tensor"),
        (lambda: x.add_(differs + 1), r"aten::add"),
    ]
    for work, words in cases:
        with pytest.raises(RuntimeError, match=words):
            work().cpu()
    assert x.sum().item() == 16


@on_processes
def test_a_fault_in_one_processs_shard_is_raised_in_all():
    indices = sharded(torch.tensor([0, 1, 2, 9]), ("x", "y"))
    with pytest.raises(IndexError):
        F.embedding(indices, torch.ones(4, 2).to("xla")).sum().item()
