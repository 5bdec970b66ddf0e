"""Trains a model on the CPU and a copy on the device, as a plain loop does."""

import copy

import torch
from support import executions, replays, to_cpu

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

# The arguments with which `Trainer` does what `plain_sgd` does.
AS_PLAIN_SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}


def launches():
    xm.wait_device_ops()
    return executions() + replays()


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def train(model, loss_of, device, make_optimizer=plain_sgd, steps=3):
    """`loss_of` takes the model and the device. Returns the losses, and how many programs the last step was."""
    optimizer, losses = make_optimizer([x for x in model.to(device).parameters() if x.requires_grad]), []
    for _ in range(steps):
        before = launches()
        optimizer.zero_grad()
        losses.append(loss_of(model, device))
        losses[-1].backward()
        optimizer.step()
        torch_xla.sync(wait=True)
    return [loss.item() for loss in losses], launches() - before


def assert_trains_as_on_the_cpu(model, loss_of, make_optimizer=plain_sgd, tolerance=1e-4):
    """Trains the model on the CPU, and returns the device's copy."""
    on_device = copy.deepcopy(model)
    with torch.compiler.set_stance("force_eager"):  # Inductor would take minutes.
        expected, _ = train(model, loss_of, "cpu", make_optimizer)
    assert expected[-1] < expected[0]
    actual, launched = train(on_device, loss_of, "xla", make_optimizer)
    assert (launched, met.executed_fallback_ops()) == (1, []), launched
    weights = [
        {name: x for name, x in each.named_parameters() if x.requires_grad} for each in (on_device, model)
    ]
    torch.testing.assert_close(
        (actual, to_cpu(weights[0])), (expected, weights[1]), rtol=tolerance, atol=tolerance
    )
    return on_device
