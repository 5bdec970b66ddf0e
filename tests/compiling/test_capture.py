"""A captured step gives what its code would, or else goes on running the code and says why."""

import copy
import random

import pytest
import torch
from on_devices import on_devices
from on_ranks import on_ranks
from support import compiles, executions, to_cpu, to_device
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
from torch_xla.experimental.capture import capture


def captured_steps():
    return met.counter_value("CapturedStep") or 0


def small_model():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))


def step_of(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = (model(x) - x[:, :1]).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return {"loss": loss.detach(), "rows": len(x)}

    return step


def assert_trains_as_on_cpu(make_optimizer, between=None, batches=None, prepare=lambda x: x):
    """`between(number, model, optimizer)` is called after each step."""
    initial, results = small_model(), []
    batches = batches or list(torch.randn(9, 16, 6))
    for device in ("cpu", "xla"):
        model = copy.deepcopy(initial).to(device)
        model[0].bias.requires_grad_(False)  # Before a batch norm, its gradient is only rounding.
        optimizer, losses = make_optimizer(model.parameters(), device), []
        step = step_of(model, optimizer) if device == "cpu" else capture(step_of(model, optimizer))
        for number, x in enumerate(batches):
            losses.append(step(x if device == "cpu" else prepare(x.to(device))))
            if between:
                between(number, model, optimizer)
        results.append(to_cpu([losses, dict(model.state_dict()), [x.grad for x in model.parameters()]]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


OPTIMIZERS = {
    "sgd": lambda parameters, device: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "fused": lambda parameters, device: torch.optim.AdamW(parameters, lr=0.01, fused=True),
    "capturable": lambda parameters, device: torch.optim.Adam(
        parameters, lr=0.01, capturable=device == "xla"
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_training_step_is_captured_with_its_optimizer(name):
    assert_trains_as_on_cpu(OPTIMIZERS[name])
    assert captured_steps() == 6


def test_the_code_stops_running_and_the_program_stays_the_same():
    calls, total = [], to_device(torch.zeros(3))

    @capture
    def add(x):
        calls.append(None)
        return total.add_(x) * 2

    results = [add(to_device(torch.full((3,), float(number)))) for number in range(6)]
    assert (len(calls), executions(), compiles()) == (2, 6, 1)
    assert [result[0].item() for result in results] == [0, 2, 6, 12, 20, 30]
    add.reset()
    add(total)
    assert len(calls) == 3


def change_rate(number, model, optimizer):
    optimizer.param_groups[0]["lr"] *= 0.5


@pytest.mark.parametrize("name", ["fused", "capturable"])
def test_the_learning_rate_may_change_between_calls(name):
    assert_trains_as_on_cpu(OPTIMIZERS[name], change_rate)
    assert captured_steps() == 6


CHANGES = {
    "mode": lambda model, optimizer: model.eval(),
    "setting": lambda model, optimizer: optimizer.param_groups[0].update(weight_decay=0.5),
    "frozen": lambda model, optimizer: model[0].weight.requires_grad_(False),
    "weights": lambda model, optimizer: model.load_state_dict(
        {k: v * 2 for k, v in model.state_dict().items()}
    ),
    "data": lambda model, optimizer: setattr(model[3].weight, "data", model[3].weight.data + 1),
    "state": lambda model, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    "cleared state": lambda model, optimizer: optimizer.state.clear(),
    "gradients": lambda model, optimizer: optimizer.zero_grad(),
    "buffer": lambda model, optimizer: setattr(model[1], "running_mean", model[1].running_mean + 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_is_followed(name):
    def between(number, model, optimizer):
        if number == 4:
            CHANGES[name](model, optimizer)

    assert_trains_as_on_cpu(OPTIMIZERS["fused"], between)
    assert captured_steps() >= 3


def test_each_shape_is_captured_apart():
    batches = [torch.randn(rows, 6) for rows in [16, 16, 16, 16, 5, 16, 16, 16, 5, 5, 5, 16]]
    assert_trains_as_on_cpu(OPTIMIZERS["fused"], batches=batches)
    assert captured_steps() >= 3


def test_random_operators_draw_what_they_would_have():
    def draw(x):
        return nn.functional.dropout(x), torch.randn_like(x)

    results = []
    for function in draw, capture(draw):
        torch.manual_seed(3)
        x = to_device(torch.ones(50))
        results.append(to_cpu([*(function(x) for _ in range(5)), torch.rand_like(x)]))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert captured_steps() == 3 and not torch.equal(results[1][3][1], results[1][4][1])


def test_a_write_to_an_argument_reaches_the_callers_tensor():
    double = capture(lambda x, factor: x.mul_(factor).sum())
    tensors = [to_device(torch.full((2, 3), float(number))) for number in range(5)]
    assert [double(x[1], factor=2).item() for x in tensors] == [0, 6, 12, 18, 24]
    assert (tensors[4].tolist(), captured_steps()) == ([[4] * 3, [8] * 3], 3)


def test_arguments_that_share_memory_see_each_others_writes():
    def function(x, y):
        x.add_(1)
        return y * 2

    step = capture(function)
    for number in range(4):
        assert step(*to_device(list(torch.ones(2, 2)))).tolist() == [2, 2]
        same = to_device(torch.full((2,), float(number)))
        assert step(same, same).tolist() == [2 * number + 2] * 2


kept = []
OBSTACLES = {
    "reads": lambda x, number: x * x.sum().item(),
    "numbers from the host differ": lambda x, number: x * number,
    "operators or their shapes differ": lambda x, number: x.repeat(number + 1).sum(),
    "launches a part": lambda x, number: (y := x + 1, torch_xla.sync(), y * 2)[-1],
    "random numbers on the host": lambda x, number: x * (random.random() < 2),
    "keeps a tensor": lambda x, number: kept.append(x + 1) or x * 2,
    "returns other numbers": lambda x, number: (x + 1, number),
    "step closure": lambda x, number: xm.add_step_closure(lambda: None) or x + 1,
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_a_step_that_cannot_be_captured_runs_its_code_and_warns_once(cause):
    numbers, x = iter(range(99)), torch.arange(3.0)
    step = capture(lambda x: OBSTACLES[cause](x, next(numbers)))
    with pytest.warns(UserWarning, match=cause) as caught:
        results = to_cpu([step(to_device(x)) for _ in range(10)])
    torch.testing.assert_close(results, [OBSTACLES[cause](x, number) for number in range(10)])
    assert (len(caught), captured_steps()) == (1, 0)


def test_an_optimizer_that_counts_on_the_host_is_not_captured():
    with pytest.warns(UserWarning, match="capturable=True or fused=True"):
        assert_trains_as_on_cpu(lambda parameters, device: torch.optim.AdamW(parameters, lr=0.01))
    assert captured_steps() == 0


def test_mistaken_arguments_are_named():
    step = capture(lambda x: x)
    with pytest.raises(TypeError, match="a Tensor on cpu"):
        step(torch.ones(2))
    with pytest.raises(ValueError, match="requires a gradient"):
        step(to_device(torch.ones(2)).requires_grad_())


def test_an_error_in_the_code_or_the_data_leaves_the_step_usable():
    table, fails = to_device(torch.arange(4.0)), [True]

    @capture
    def pick(index):
        if fails:
            raise KeyError(fails.pop())
        return table[index]

    with pytest.raises(KeyError):
        pick(to_device(torch.tensor([0])))
    assert [pick(to_device(torch.tensor([i]))).item() for i in range(4)] == [0, 1, 2, 3]
    with pytest.raises(IndexError):
        pick(to_device(torch.tensor([9]))).item()
    assert (pick(to_device(torch.tensor([2]))).item(), captured_steps()) == (2, 4)


@pytest.mark.slow
def test_a_transformers_model_is_captured():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
    initial = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes)
    )
    batches, losses = torch.randint(50, (6, 2, 8)), []
    for device, wrap in ("cpu", lambda step: step), ("xla", capture):
        model = copy.deepcopy(initial).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @wrap
        def step(tokens, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := model(tokens, labels=tokens).loss).backward()
            optimizer.step()
            return loss

        losses.append([step(tokens.to(device)).item() for tokens in batches])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5) and captured_steps() >= 3


@on_devices()
def test_a_sharded_step_is_captured():
    def shard(x):
        xs.mark_sharding(x, xs.get_1d_mesh("data"), ("data", None))
        return x

    assert_trains_as_on_cpu(OPTIMIZERS["fused"], prepare=shard)
    assert captured_steps() == 6


@on_ranks(2)
def test_collectives_run_once_in_each_call(rank, size):
    step = capture(lambda x: xm.all_reduce("sum", x * 2))
    results = [step(to_device(torch.tensor(float(rank + number)))).item() for number in range(5)]
    assert (results, captured_steps()) == ([2, 6, 10, 14, 18], 3)
    assert xm.all_reduce("sum", to_device(torch.tensor(1))).item() == size
