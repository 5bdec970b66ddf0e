"""The memory that offloading saves on an H100, by its compiler. Nothing runs."""

import contextlib

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import torch_xla
from torch_xla.experimental.offloading import offload_optimizer_state, offloading_partition
from torch_xla.experimental.scan_layers import scan_layers

LAYERS, WIDTH, ROWS = 16, 256, 16384
ACTIVATION = ROWS * WIDTH * 4


def layers(width=WIDTH):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width, bias=False), nn.Tanh()) for _ in range(LAYERS))
    )


def plan_of(forward, hooks=contextlib.nullcontext):
    model = layers().to("xla")

    def gradients(x):
        with hooks():
            loss = forward(model, x).square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    return torch_xla.plan(gradients, torch.empty(ROWS, WIDTH, device="meta"))


def checkpointed(model, x):
    for layer in model:
        x = checkpoint(layer, x, use_reentrant=False)
    return x


def test_without_it_every_activation_is_on_the_device():
    plan = plan_of(nn.Module.__call__)
    assert plan.temporary_bytes >= LAYERS * ACTIVATION and plan.host_bytes == 0


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param((nn.Module.__call__, save_on_cpu), id="save_on_cpu"),
        pytest.param((checkpointed, save_on_cpu), id="of checkpoints", marks=pytest.mark.slow),
        pytest.param((lambda model, x: scan_layers(model, x, offloading_partition),), id="scan"),
    ],
)
def test_the_device_holds_only_a_few_activations(arguments):
    plan = plan_of(*arguments)
    assert plan.programs == 1 and plan.temporary_bytes <= 7.5 * ACTIVATION
    assert plan.host_bytes >= LAYERS * ACTIVATION and "offloaded to the host" in str(plan)


@pytest.mark.parametrize("options", [{}, pytest.param({"foreach": True}, marks=pytest.mark.slow)], ids=str)
def test_the_device_holds_only_a_few_parameters_state(options):
    model = layers(1024).to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    weights = sum(each.nbytes for each in model.parameters())

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    batch = torch.empty(64, 1024, device="meta")
    plain = torch_xla.plan(step, batch)
    offload_optimizer_state(optimizer)
    offloaded = torch_xla.plan(step, batch)
    assert offloaded.host_bytes == 2 * weights
    assert offloaded.bytes_per_device <= plain.bytes_per_device - 1.75 * weights
