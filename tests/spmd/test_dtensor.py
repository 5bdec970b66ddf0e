import copy

import pytest
import torch
from on_devices import assert_close, on_devices, spec_for, spec_of
from torch import nn
from torch.distributed.tensor import (
    DeviceMesh,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
    init_device_mesh,
)

import torch_xla.distributed.spmd as xs


def device_grid():
    return init_device_mesh("xla", (2, 4), mesh_dim_names=("x", "y"))


@on_devices()
def test_placements_become_a_partition_spec_and_come_back():
    whole = torch.randn(8, 4, requires_grad=True)
    for placements, partition_spec in [
        ((Shard(0), Shard(1)), ("x", "y")),
        ((Replicate(), Shard(0)), ("y", None)),
        ((Shard(0), Shard(0)), (("x", "y"), None)),
        ((Replicate(), Replicate()), (None, None)),
    ]:
        tensor = distribute_tensor(whole, device_grid(), placements)
        assert (tensor.sharding_spec, tensor.placements) == (spec_for(*partition_spec), placements)
        assert tensor.is_leaf and tensor.requires_grad
        assert_close(tensor, whole)
    assert distribute_tensor(whole, device_grid()).sharding_spec == "{replicated}"
    assert distribute_tensor(whole, device_grid(), [Shard(-1), Replicate()]).sharding_spec == spec_for(
        None, "x"
    )


@on_devices()
def test_redistributing_leaves_the_original_and_passes_gradients():
    whole = torch.randn(8, 4, requires_grad=True)
    tensor = distribute_tensor(whole, device_grid(), [Shard(0), Shard(1)])
    moved = tensor.redistribute(device_grid(), [Shard(1), Shard(0)])
    full = moved.full_tensor()
    full.square().sum().backward()
    assert [spec_of(each) for each in (tensor, moved, full)] == [
        spec_for(0, 1),
        spec_for(1, 0),
        "{replicated}",
    ]
    assert_close(tensor.grad, 2 * whole)


@on_devices()
def test_placements_that_cannot_be_had_are_refused():
    whole = torch.ones(8, 4)
    with pytest.raises(ValueError, match="only Shard and Replicate"):
        distribute_tensor(whole, device_grid(), [Partial(), Shard(0)])
    with pytest.raises(ValueError, match="as many placements"):
        distribute_tensor(whole, device_grid(), [Shard(0)])
    with pytest.raises(IndexError, match="out of range"):
        distribute_tensor(whole, device_grid(), [Shard(0), Shard(2)])
    with pytest.raises(ValueError, match="must match the number of devices"):
        distribute_tensor(whole, DeviceMesh("xla", [0, 1]), [Shard(0)])
    with pytest.raises(ValueError, match="partition_spec"):
        _ = (distribute_tensor(whole, device_grid()) + 1).placements


def in_place(name, module, mesh):
    for parameter in module.parameters(recurse=False):
        distribute_tensor(parameter, mesh, [Shard(0), Shard(0)])


def by_replacing(name, module, mesh):
    for key, parameter in list(module.named_parameters(recurse=False)):
        module.register_parameter(key, nn.Parameter(distribute_tensor(parameter, mesh, [Shard(0), Shard(0)])))


@pytest.mark.parametrize("partition", [in_place, by_replacing, xs.auto_policy])
@on_devices()
def test_a_distributed_module_trains_like_the_plain_one(partition):
    plain, x = nn.Sequential(nn.Linear(4, 16), nn.Tanh()), torch.randn(6, 4)
    model = distribute_module(
        copy.deepcopy(plain),
        device_grid(),
        partition,
        input_fn=lambda module, inputs, mesh: distribute_tensor(inputs[0], mesh, [Shard(0), Replicate()]),
        output_fn=lambda module, output, mesh: output.sum(),
    )
    for each in plain, model:
        each(x).sum().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert spec_of(model[0].weight) == spec_of(model[0].weight.grad) == spec_for(("x", "y"), None)
    assert_close(model[0].weight, plain[0].weight)
