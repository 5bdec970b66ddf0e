"""`torch.nn.SyncBatchNorm` gives what the CPU's batch norm gives on the whole batch."""

import copy

import torch
import torch.distributed as dist
from on_devices import on_devices, sharded
from on_ranks import on_ranks
from support import executions, to_cpu
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met


def check(rows, rank, group=None, place=lambda x: x.to("xla"), offset=0.0, **options):
    """`rows` has each rank's batch size. The gradients are those of the sum of all their losses."""
    reference = nn.BatchNorm1d(3, **options)
    for parameter in reference.parameters():
        nn.init.normal_(parameter)
    layer = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference), group).to("xla")
    for training in True, True, not reference.track_running_stats:
        whole, weights = (
            (torch.randn(sum(rows), 3, 5) + offset).requires_grad_(),
            torch.randn(sum(rows), 3, 5),
        )
        own = place(whole.detach().split(rows)[rank]).requires_grad_()
        torch_xla.sync(wait=True)
        met.clear_all()
        actual = layer.train(training)(own)
        (actual * weights.split(rows)[rank].to("xla")).sum().backward()
        assert len(rows) == 1 or executions() == 0
        expected = reference.train(training)(whole)
        (expected * weights).sum().backward()
        torch.testing.assert_close(
            to_cpu((actual, own.grad, layer.state_dict())),
            (expected.split(rows)[rank], whole.grad.split(rows)[rank], reference.state_dict()),
            atol=1e-5 + 1e-6 * offset,
            rtol=1e-5,
        )
        assert met.executed_fallback_ops() == []
    return layer, reference


def test_in_one_process():
    check([4], 0)


@on_devices()
def test_under_spmd():
    check([8], 0, place=lambda x: sharded(x, ("x", "y"), None, None))


@on_ranks(3)
def test_without_a_process_group_it_takes_all_ranks(rank, size):
    layer, reference = check([2, 0, 3], rank)
    total = torch_xla.core.xla_model.all_reduce("sum", layer.weight.grad)
    torch.testing.assert_close(total.cpu(), reference.weight.grad)


@on_ranks(slow_sizes=[3])
def test_options_and_a_large_mean(rank, size):
    dist.init_process_group("xla", init_method="xla://")
    check([1, 1, 2], rank, momentum=None, offset=1000)
    check([1, 1, 2], rank, affine=False, track_running_stats=False)
    dist.destroy_process_group()


@on_ranks(slow_sizes=[3])
def test_a_subgroup_keeps_to_its_own_ranks(rank, size):
    dist.init_process_group("xla", init_method="xla://")
    pair, single = dist.new_group([0, 2]), dist.new_group([1])
    check(*([4], 0, single) if rank == 1 else ([2, 3], rank // 2, pair))
    dist.destroy_process_group()


@on_ranks(slow_sizes=[3])
def test_under_distributed_data_parallel_and_autocast(rank, size):
    dist.init_process_group("xla", init_method="xla://")
    reference = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Tanh())
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)).to("xla")
    images = torch.randn(size, 2, 2, 4, 4)
    parallel = nn.parallel.DistributedDataParallel(model)
    parallel(images[rank].to("xla")).mean().backward()
    reference(images.flatten(0, 1)).mean().backward()
    torch.testing.assert_close(*([x.grad.cpu() for x in each.parameters()] for each in (model, reference)))
    with torch.autocast("xla"):
        assert model(images[rank].to("xla")).dtype == torch.bfloat16
    dist.destroy_process_group()


def check_compiled(rank, size):
    torch.compiler.reset()
    whole, reference = torch.randn(size, 4, 3, requires_grad=True), nn.BatchNorm1d(3)
    layer, own = nn.SyncBatchNorm(3).to("xla"), whole[rank].detach().to("xla").requires_grad_()
    actual, expected = torch.compile(layer, fullgraph=True)(own), reference(whole.flatten(0, 1))
    for result in actual, expected:
        result.sin().sum().backward()
    torch.testing.assert_close(
        to_cpu((actual, own.grad, layer.state_dict())),
        (expected.view_as(whole)[rank], whole.grad[rank], reference.state_dict()),
    )


def test_it_compiles_whole_in_one_process():
    check_compiled(0, 1)


@on_ranks(slow_sizes=[3])
def test_it_compiles_whole_on_several_ranks(rank, size):
    check_compiled(rank, size)
    dist.init_process_group("xla", init_method="xla://")
    check_compiled(rank, size)
    dist.destroy_process_group()
