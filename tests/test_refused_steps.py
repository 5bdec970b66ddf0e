"""A step that is refused for memory leaves what an eager error at its largest operator would have left."""

import copy

import pytest
import torch
from support import run_python, to_cpu
from torch import nn

import torch_xla

TOO_MANY = 2**20

OPTIMIZERS = {
    "SGD": lambda params: torch.optim.SGD(params, 0.1),
    "momentum": lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, weight_decay=0.1),
    "AdamW": lambda params: torch.optim.AdamW(params, 0.1),
    "AdamW loop": lambda params: torch.optim.AdamW(params, 0.1, foreach=False),
    "AdamW foreach": lambda params: torch.optim.AdamW(params, 0.1, foreach=True),
    "AdamW fused": lambda params: torch.optim.AdamW(params, 0.1, fused=True),
    "Adagrad": lambda params: torch.optim.Adagrad(params, 0.1, lr_decay=0.5),
}


def loss_of(model, batch):
    features = model(batch)
    return (features @ features.t()).tanh().mean()


def train(model, optimizer, batch):
    loss = loss_of(model, batch.to(model.weight.device))
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_as_if_the_batch_had_never_come(name, steps_before, device):
    reference, batch = nn.Linear(2, 2), torch.randn(8, 2)
    model = copy.deepcopy(reference).to(device)
    runs = [(each, OPTIMIZERS[name](each.parameters())) for each in (reference, model)]
    for step in range(steps_before + 2):
        if step == steps_before:
            with pytest.raises(torch.OutOfMemoryError, match=r" out of memory\."):
                train(*runs[1], torch.randn(TOO_MANY, 2))
        for each, optimizer in runs:
            train(each, optimizer, batch)
            optimizer.zero_grad()
    torch.testing.assert_close(to_cpu(model.state_dict()), reference.state_dict())


def test_writes_before_the_failure_stand_and_those_after_it_are_undone(device):
    weights, decayed, count = (
        torch.ones(3, 2).to(device).clone(),
        torch.ones(2).to(device),
        torch.ones(()).to(device),
    )
    weights.mul_(3)
    count += 1
    failed = torch.ones(TOO_MANY, TOO_MANY, device=device).cumsum(0)[-1, :2]
    weights[1].mul_(0.5).add_(failed)
    decayed.mul_(0.5)
    made_later = torch.ones(2, 2, device=device).triu_()
    sum_made_later = torch.zeros(2, device=device).add_(failed)
    with pytest.raises(torch.OutOfMemoryError):
        torch_xla.sync()
    assert (weights.tolist(), decayed.tolist(), count.item()) == ([[3, 3]] * 3, [1, 1], 2)
    assert made_later.tolist() == [[1, 1], [0, 1]]
    with pytest.raises(torch.OutOfMemoryError, match="lost to an earlier error"):
        sum_made_later.cpu()


def test_a_lost_value_cannot_overwrite_a_good_one(device):
    weights = torch.ones(2).to(device)
    lost = torch.ones(TOO_MANY, TOO_MANY, device=device).cumsum(0)[-1, :2]
    with pytest.raises(torch.OutOfMemoryError):
        torch_xla.sync()
    with pytest.raises(torch.OutOfMemoryError, match="lost to an earlier error"):
        weights -= 0.1 * lost
    assert weights.tolist() == [1, 1]


@pytest.mark.compiled
def test_many_activations_that_each_fit_are_blamed_before_weights_that_are_pending(device):
    side = int((torch_xla.core.xla_model.get_memory_info()["bytes_limit"] / 4 / 6) ** 0.5)
    scales = [nn.Parameter(torch.full((side,), 2.0, device=device)) for _ in range(16)]
    optimizer = torch.optim.AdamW(scales, foreach=False)
    x = torch.ones(side, 1, device=device).expand(-1, side)
    for scale in scales:
        x = (x * scale).softmax(-1)
    x[0, 0].backward()
    del x
    optimizer.step()
    with pytest.raises(torch.OutOfMemoryError, match=rf"shape \[{side}, {side}\]"):
        torch_xla.sync()
    assert all((scale == 2).all() and scale.grad is None for scale in scales)
    assert not optimizer.state


def test_accelerate_finds_a_batch_size():
    done = run_python("""
        import torch
        from accelerate import Accelerator, find_executable_batch_size

        accelerator, model = Accelerator(), torch.nn.Linear(1, 1)
        before = model.weight.item()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0))

        sizes = iter([2**19, 8])

        @find_executable_batch_size(starting_batch_size=2**20, reduce_batch_size_fn=lambda: next(sizes))
        def train(size):
            for batch in accelerator.prepare(torch.utils.data.DataLoader([torch.ones(size, 1)], batch_size=None)):
                x = model(batch)
                accelerator.backward((x @ x.t()).sin().cumsum(0).mean())
                optimizer.step()
                optimizer.zero_grad()
            return size

        print(train(), model.weight.device, round(abs(model.weight.item() - before), 3))
    """)
    assert done.stdout.split() == ["8", "xla:0", "0.1"]
