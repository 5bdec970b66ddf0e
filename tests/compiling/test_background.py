"""A step does not wait for its compile if it can run in another way."""

import time

import plugin_under_test
import pytest
import torch
from support import compiles, executions, replays

import torch_xla.debug.metrics as met

pytestmark = [
    pytest.mark.usefixtures("by_default"),
    pytest.mark.skipif(plugin_under_test.DEVICE != "CPU", reason="only the CPU plugin replays large graphs"),
]


@pytest.fixture(autouse=True)
def in_the_background(monkeypatch):
    monkeypatch.delenv("LAZULI_BACKGROUND_COMPILE")


def long_step(x):
    for _ in range(110):
        x = x.sin() + 1
    return x


def run_and_check(step, x):
    torch.testing.assert_close(step(x.to("xla")).cpu(), step(x))


def test_a_long_step_is_replayed_until_its_program_is_there():
    x = torch.randn(53)
    for _ in range(3):
        run_and_check(long_step, x)
    assert (met.counter_value("BackgroundCompile"), replays(), executions()) == (1, 3, 0)
    while executions() == 0:
        run_and_check(long_step, x)
        time.sleep(0.01)
    before = replays()
    run_and_check(long_step, x)
    assert (compiles(), replays()) == (1, before)


@pytest.mark.parametrize("way", ["setting", "deterministic"])
def test_a_run_that_must_repeat_waits(way, monkeypatch):
    if way == "setting":
        monkeypatch.setenv("LAZULI_BACKGROUND_COMPILE", "0")
    torch.use_deterministic_algorithms(way == "deterministic")
    try:
        for _ in range(3):
            run_and_check(long_step, torch.randn(len(way) + 60))
    finally:
        torch.use_deterministic_algorithms(False)
    assert (met.counter_value("BackgroundCompile"), replays(), executions()) == (None, 2, 1)


@pytest.mark.parametrize(("length", "most_compiles"), [(5, 5), (7, 7), (45, 2)])
def test_a_cycle_of_any_length_ends_up_compiled(length, most_compiles):
    def step(x):
        for _ in range(length):
            x = x.tanh() + 1
        return x.sum(0)

    for _ in range(5):
        before = replays()
        for size in range(3, 3 + length):
            run_and_check(step, torch.randn(size, 2))
    assert replays() == before and 0 < compiles() <= most_compiles


def test_a_size_that_never_comes_back_is_padded_in_the_end():
    for size in range(2, 140):
        before = replays()
        run_and_check(lambda x: x.cos().cumsum(0).softmax(0), torch.randn(size))
    assert replays() == before and compiles() <= 2


def test_a_condition_on_a_mask_does_not_split_the_step():
    x, mask = torch.randn(3, 59), torch.ones(3, 59, dtype=torch.int64)
    for last in (1, 0):
        mask[2, -1] = last
        hidden = x.to("xla").exp()
        assert bool(mask.to("xla").bool().all()) == bool(last)
        torch.testing.assert_close(hidden.sum().cpu(), x.exp().sum())
    assert (met.counter_value("ReplayedCondition"), replays() + executions()) == (2, 2)


def test_the_test_that_ends_a_loop_launches_each_round():
    x = torch.eye(3).to("xla")
    for _ in range(3):
        left, before = torch.full((), 5, device="xla"), replays() + executions()
        while True:
            x = x @ x
            left = left - 1
            if left == 0:
                break
        assert replays() + executions() == before + 5
