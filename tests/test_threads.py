"""Threads share a device's tape, and each hears of its own errors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import torch_xla


@pytest.fixture
def threads():
    """Three functions, each of which runs a function in a thread of its own."""
    pools = [ThreadPoolExecutor(1) for _ in range(3)]
    yield [lambda *call, pool=pool: pool.submit(*call).result() for pool in pools]
    for pool in pools:
        pool.shutdown()


@pytest.fixture
def look_up(device):
    table = torch.arange(5.0).view(5, 1).to(device)
    return lambda token: F.embedding(torch.tensor([token]).to(device), table)


def test_an_index_error_waits_for_the_thread_that_made_it(threads, look_up):
    guilty, innocent, _ = threads
    bad = guilty(look_up, 7)
    assert innocent(lambda: look_up(2).item()) == 2
    innocent(lambda: torch_xla.sync(wait=True))
    with pytest.raises(IndexError, match="embedding"):
        guilty(bad.item)
    assert guilty(lambda: look_up(1).item()) == 1


def test_each_of_two_guilty_threads_gets_its_own_error(threads, look_up, device):
    first, second, innocent = threads
    bad_row = first(look_up, 7)
    bad_quotient = second(lambda: 1 // torch.zeros(1, dtype=torch.int32).to(device))
    assert innocent(lambda: look_up(2).item()) == 2
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        second(bad_quotient.item)
    with pytest.raises(IndexError):
        first(bad_row.item)


def test_a_value_that_is_handed_on_takes_its_error_with_it(threads, look_up):
    worker, innocent, reader = threads
    bad = worker(look_up, 7)
    assert innocent(lambda: look_up(2).item()) == 2
    for _ in range(3):
        bad = bad + 1
        innocent(torch_xla.sync)
    with pytest.raises(IndexError):
        reader(bad.item)
    assert worker(lambda: look_up(1).item()) == 1
    with pytest.raises(IndexError):
        worker(bad.item)


def test_running_out_of_memory_is_the_error_of_the_thread_that_asked_for_it(threads, look_up, device):
    guilty, innocent, _ = threads
    huge = guilty(lambda: torch.ones(2**20, 2**20, device=device).cumsum(0))
    assert innocent(lambda: look_up(2).item()) == 2
    with pytest.raises(torch.OutOfMemoryError):
        guilty(torch_xla.sync)
    del huge
    assert guilty(lambda: look_up(1).item()) == 1


def test_threads_that_run_at_once_each_get_their_own_answers(look_up):
    def serve(token):
        try:
            return look_up(token).item()
        except IndexError:
            return None

    tokens = [3, 9, 1, 4, 7, 0] * 20
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(serve, tokens)) == [token if token < 5 else None for token in tokens]
