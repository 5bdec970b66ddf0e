"""Long attention, and what is offloaded, stay split over the batch and the heads."""

import os
from unittest import mock

import pytest
import torch
from absent_gpu import cuda_compiler_installed
from on_devices import assert_close, grid, on_devices, sharded, spec_for, spec_of
from partitioned import TARGETS, Partitioned
from torch.nn import functional

import torch_xla
import torch_xla.distributed.spmd as xs
from torch_xla.experimental.offloading import offload_optimizer_state, offloading_partition
from torch_xla.experimental.scan import scan

LENGTH = 1100
BY_BATCH_AND_HEADS = "x", "y", None, None


def gradients(query, key, value, mask=None, **options):
    result = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)
    return result, *torch.autograd.grad(result, (query, key, value), result)


def arrays(heads=(8, 4, 4), dtype=torch.float32):
    return [torch.randn(2, each, LENGTH, 8, dtype=dtype, requires_grad=True) for each in heads]


@pytest.mark.parametrize(
    "spec", [BY_BATCH_AND_HEADS, pytest.param(("x", None, "y", None), marks=pytest.mark.slow)], ids=str
)
@on_devices()
def test_values_are_pytorchs(spec):
    inputs, mask = arrays(), torch.rand(2, 1, 1, LENGTH) < 0.8
    found = gradients(*(sharded(x, *spec) for x in inputs), mask.to("xla"))
    torch_xla.sync()
    for got, wanted in zip(found, gradients(*inputs, mask), strict=True):
        assert_close(got, wanted, atol=1e-5, rtol=1e-4)
    assert spec != BY_BATCH_AND_HEADS or {spec_of(each) for each in found} == {spec_for(*spec)}


@pytest.mark.parametrize("target", TARGETS)
@on_devices()
def test_no_device_gets_anothers_part(target):
    inputs = [sharded(x, *BY_BATCH_AND_HEADS) for x in arrays()]
    step = Partitioned(lambda: gradients(*inputs, is_causal=True, dropout_p=0.1), target)
    assert not step.collectives
    assert max(array.elements for array in step.arrays if array.dtype == "f32") < LENGTH**2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "spec", "own"),
    [
        ((8, 4, 4), BY_BATCH_AND_HEADS, (1, 2)),
        ((8, 8, 8), (None, ("x", "y"), None, None), (2, 1)),
        ((8, 4, 4), ("x", None, None, None), (1, 8)),
        ((8, 1, 1), ("x", None, None, None), (1, 8)),
    ],
)
@pytest.mark.parametrize("has_mask", [False, True])
@on_devices()
def test_each_gpu_calls_cudnn_on_its_own_part(heads, spec, own, has_mask):
    inputs = [sharded(x, *spec) for x in arrays(heads, torch.bfloat16)]
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).to("xla") if has_mask else None
    with mock.patch.dict(os.environ, LAZULI_CUDNN_ATTENTION="1"):
        step = Partitioned(lambda: gradients(*inputs, mask), "h100")
    calls = [each for each in step.instructions if each.custom_call_target.startswith("__cudnn$fmha")]
    assert [call.results[0].dims for call in calls] == [(*own, LENGTH, 8)] * 2 and not step.collectives


@pytest.mark.filterwarnings("ignore:Offloading saved nothing")
@pytest.mark.parametrize("rows", [64, 65])
@on_devices()
def test_offloaded_state_keeps_its_sharding(rows):
    weight = torch.randn(rows, 16, requires_grad=True)
    on_device = sharded(weight, "y", None)
    optimizers = [torch.optim.Adam([each], lr=0.1) for each in (weight, on_device)]
    offload_optimizer_state(optimizers[1])

    def step(which):
        parameter = (weight, on_device)[which]
        with torch.autograd.graph.save_on_cpu():
            loss = (parameter.tanh() @ parameter.mT).square().sum()
        loss.backward()
        optimizers[which].step()
        optimizers[which].zero_grad()

    for _ in range(3):
        step(0), step(1), torch_xla.sync()
    assert_close(on_device.detach(), weight.detach(), atol=1e-4, rtol=1e-4)
    assert spec_of(optimizers[1].state[on_device]["exp_avg"]) == spec_of(on_device)


@pytest.mark.slow
@on_devices()
def test_each_gpu_offloads_its_own_shard():
    weights = [sharded(torch.randn(1024, 256, requires_grad=True), ("x", "y"), None) for _ in range(4)]
    optimizer = torch.optim.Adam(weights)
    offload_optimizer_state(optimizer)

    def step():
        sum(each.square().sum() for each in weights).backward()
        optimizer.step()
        optimizer.zero_grad()

    with cuda_compiler_installed():
        plan = torch_xla.plan(step)
    assert plan.host_bytes == 2 * sum(each.nbytes for each in weights) // 8 and not plan.collectives


@pytest.mark.slow
@pytest.mark.parametrize("way", ["save_on_cpu", "scan", "shard_map"])
@on_devices()
def test_each_gpu_offloads_its_own_activations(way):
    spec = ("x", "y"), None
    batch, weights = (
        sharded(torch.zeros(2**19, 128), *spec),
        torch.randn(16, 128, 128).to("xla").requires_grad_(),
    )

    def with_hooks(x, weights):
        with torch.autograd.graph.save_on_cpu():
            for weight in weights:
                x = (x @ weight).tanh()
        return x

    def in_loop(x, weights):
        return scan(lambda x, weight: ((x @ weight).tanh(), None), x, weights, offloading_partition)[0]

    forward = {
        "save_on_cpu": with_hooks,
        "scan": in_loop,
        "shard_map": xs.shard_map(with_hooks, grid(), (spec, (None, None, None)), spec),
    }[way]
    with cuda_compiler_installed():
        plan = torch_xla.plan(lambda: torch.autograd.grad(forward(batch, weights).square().sum(), weights))
    shard = batch.nbytes // 8
    assert 16 * shard <= plan.host_bytes < 34 * shard and plan.temporary_bytes < 12 * shard
    assert set(plan.collectives) == {"all-reduce"}
