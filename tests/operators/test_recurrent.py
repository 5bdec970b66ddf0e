"""Recurrent layers run as loops, and give the CPU's results and gradients."""

import copy
import functools

import pytest
import torch
from support import to_cpu, to_device
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
}
OPTIONS = [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False}]


def results_and_gradients(layer, x, *states, order=1):
    inputs = [each.detach().requires_grad_() for each in (x, *states)]
    hidden = None if not states else tuple(inputs[1:]) if len(states) == 2 else inputs[1]
    results = tree_leaves(layer(inputs[0], hidden))
    for _ in range(order):
        loss = sum(each.double().sin().sum() for each in results)
        results += torch.autograd.grad(loss, [*inputs, *layer.parameters()], create_graph=order > 1)
    return results


def on_both(layer, *inputs, **options):
    found = to_cpu(results_and_gradients(copy.deepcopy(layer).to("xla"), *to_device(inputs), **options))
    assert met.executed_fallback_ops() == [] and met.counter_value("xla::recurrence")
    return found, results_and_gradients(layer, *inputs, **options)


@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "deep", "no bias"])
@pytest.mark.parametrize("kind", KINDS)
def test_results_and_gradients(kind, options):
    layer = KINDS[kind](3, 5, **options)
    states = torch.randn(1 + (kind == "lstm"), 4 if "num_layers" in options else 1, 6, 5)
    torch.testing.assert_close(*on_both(layer, torch.randn(6, 6, 3), *states), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_replay_gives_the_same(kind, monkeypatch):
    monkeypatch.setenv("LAZULI_COMPILE", "auto")
    torch.testing.assert_close(*on_both(KINDS[kind](2, 7), torch.randn(5, 3, 2)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_second_derivatives_of_one_unbatched_sequence(kind):
    layer = KINDS[kind](2, 3).double()
    torch.testing.assert_close(*on_both(layer, torch.randn(4, 2).double(), order=2))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_under_autocast_it_is_near_float32(kind):
    layer, x = KINDS[kind](8, 8), torch.randn(7, 2, 8)
    with torch.autocast("xla", torch.bfloat16):
        found, expected = on_both(layer, x)
    for actual, exact in zip(found, expected, strict=True):
        torch.testing.assert_close(actual.float(), exact, rtol=0, atol=2**-5 * exact.abs().max().item())


def test_the_program_does_not_grow_with_the_sequence():
    layer = nn.LSTM(3, 5).to("xla")

    def lines(length):
        return xm.get_stablehlo(results_and_gradients(layer, to_device(torch.randn(length, 2, 3)))).count(
            "\n"
        )

    assert lines(100) <= lines(10)


def test_dropout_acts_between_layers_and_only_in_training():
    layer, x = nn.GRU(3, 5, num_layers=2, dropout=1.0), torch.randn(6, 2, 3)
    for is_training in True, False:
        torch.testing.assert_close(*on_both(layer.train(is_training), x), rtol=1e-4, atol=1e-5)
