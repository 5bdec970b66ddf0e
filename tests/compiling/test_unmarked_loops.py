"""A plain PyTorch loop with only `.to("xla")` added settles on a fixed set of programs."""

import copy

import pytest
import torch
from support import compiles, executions, in_new_thread, replays
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

pytestmark = pytest.mark.usefixtures("by_default")


def plain(model, batches):
    optimizer = torch.optim.AdamW(model.parameters())
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def accumulating(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for i, x in enumerate(batches):
        model(x).square().mean().backward()
        if i % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()


def two_optimizers(model, batches):
    optimizers = [torch.optim.Adam(model[0].parameters()), torch.optim.SGD(model[2].parameters(), lr=0.01)]
    for x in batches:
        model(x).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def reading_now_and_then(model, batches):
    optimizer = torch.optim.AdamW(model.parameters())
    for i, x in enumerate(batches):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        if i % 10 == 9:
            loss.item()


def by_hand(model, batches):
    for x in batches:
        model(x).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
                parameter.grad = None


def network():
    return nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 2))


@pytest.mark.parametrize("loop", [plain, accumulating, two_optimizers, reading_now_and_then, by_hand])
def test_a_loop_without_markers_settles(loop):
    expected, data = network(), torch.randn(120, 5, 7)
    model = copy.deepcopy(expected).to("xla")
    seen = []

    def batches():
        for x in data:
            xm.wait_device_ops()
            seen.append((compiles(), replays(), xm.get_memory_info()["bytes_used"], executions()))
            yield x.to("xla")

    in_new_thread(lambda: loop(model, batches()))
    loop(expected, data)
    assert seen[59][:3] == seen[119][:3] and compiles() <= 4
    assert seen[119][3] - seen[59][3] == 60
    torch.testing.assert_close(model.cpu().state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("every", [1, 2, 3])
def test_markers_are_followed_exactly(every):
    def loop():
        model = network().to("xla")
        optimizer, average = torch.optim.Adam(model.parameters()), torch.zeros(12, 7, device="xla")
        for i in range(12):
            if i == every:
                met.clear_all()
            model(torch.randn(5, 7).to("xla")).sum().backward()
            optimizer.step()
            average.lerp_(model[0].weight.detach(), 0.1)
            if i % every == every - 1:
                torch_xla.sync()

    in_new_thread(loop)
    assert not met.counter_value("AutomaticFlush")
    assert replays() + executions() == 12 // every - 1


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("LAZULI_AUTO_SYNC", "0")
    in_new_thread(lambda: plain(network().to("xla"), [torch.ones(5, 7).to("xla")] * 6))
    assert replays() + executions() == 0


def test_a_loop_that_never_reads_does_not_pile_up_its_uploads():
    total, batch = torch.zeros((), device="xla"), torch.ones(4 << 20)
    before, most = xm.get_memory_info()["bytes_used"], 0
    for _ in range(64):
        total += batch.to("xla").mean()
        most = max(most, xm.get_memory_info()["bytes_used"] - before)
    assert total.item() == 64 and most < 600 << 20


@pytest.mark.slow
def test_a_loop_that_never_reads_does_not_pile_up_its_records():
    count = torch.zeros((), dtype=torch.int64, device="xla")
    for _ in range(250_000):
        count += 1
    assert met.counter_value("AutomaticFlush") == 2 and count.item() == 250_000
