"""What asks for a sparse gradient gets a dense one."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla._internal.ops import sparse_gradients

ROWS = torch.tensor([[0, 2, 2], [5, 0, 1]])


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    sparse_gradients._warn_once.cache_clear()


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, rows: F.embedding(rows, table, padding_idx=1, sparse=True),
        lambda table, rows: F.embedding_bag(rows, table, mode="mean", padding_idx=1, sparse=True),
        lambda table, rows: F.embedding_bag(
            rows, table, mode="sum", per_sample_weights=rows / 2, sparse=True
        ),
        lambda table, rows: table.gather(0, rows, sparse_grad=True),
    ],
)
def test_the_gradient_is_dense_and_it_warns_once(look_up, device):
    table = torch.randn(6, 3)

    def gradient(device):
        weight = table.to(device, copy=True).requires_grad_()
        for _ in range(2):
            look_up(weight, ROWS.to(device)).square().sum().backward()
        return weight.grad

    expected = gradient("cpu").to_dense()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.testing.assert_close(gradient(device).cpu(), expected)
    assert ["gives a dense gradient" in str(warning.message) for warning in caught] == [True]
    assert met.executed_fallback_ops() == []


@pytest.mark.filterwarnings("ignore:.*(gives a dense gradient|Sparse invariant checks)")
@pytest.mark.parametrize("module", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.SparseAdam, {"maximize": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adagrad, {}),
    ],
)
def test_optimizers_of_sparse_gradients_train_as_on_the_cpu(module, optimizer, options, device):
    """One table stays on the CPU, and a row is left out of some steps."""
    tables = [module(6, 3, sparse=True) for _ in range(2)]

    def train(device):
        first, second = copy.deepcopy(tables)
        stepper = optimizer([first.to(device).weight, second.weight], lr=0.1, **options)
        for rows in ROWS, ROWS[:1], ROWS[1:]:

            def closure(rows=rows):
                stepper.zero_grad()
                second(rows).square().sum().backward()
                first(rows.to(device)).square().sum().backward()

            stepper.step(closure)
            torch_xla.sync()
        return first.weight.cpu(), second.weight

    torch.testing.assert_close(train(device), train("cpu"))
    assert met.executed_fallback_ops() == []
