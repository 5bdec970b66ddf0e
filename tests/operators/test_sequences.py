"""`linspace` and its relatives have the CPU's very elements wherever those are cut to integers."""

import itertools
import random

import pytest
import torch
from support import to_cpu

import torch_xla.debug.metrics as met

INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def assert_equal_on_both(calls):
    found = to_cpu([call("xla") for call in calls])
    torch.testing.assert_close(found, [call("cpu") for call in calls], rtol=0, atol=0)
    assert met.executed_fallback_ops() == []


def calls_of(function, arguments, **options):
    return [lambda device, each=each: function(*each, device=device, **options) for each in arguments]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_evenly_spaced_integers(dtype):
    ends = [(0, 7), (99, 0), (0.9, 10.9)] + [(-3, 4), (-100, 100)] * dtype.is_signed
    spans = [(*pair, steps) for pair, steps in itertools.product(ends, [0, 1, 2, 22, 50, 99])]
    powers = [(0, 2, 3), (0, 2, 7), (0, 6, 7, 2), (4, 0, 9, 3)]
    assert_equal_on_both(
        calls_of(torch.linspace, spans, dtype=dtype) + calls_of(torch.logspace, powers, dtype=dtype)
    )


def test_integers_beyond_the_digits_of_float32():
    assert_equal_on_both(
        calls_of(torch.linspace, [(0, 2**40 + 1, 37), (2**25 + 1, 2**25 + 9, 9)], dtype=torch.int64)
        + calls_of(torch.logspace, [(0, 15, 16)], dtype=torch.int64)
        + calls_of(torch.arange, [(2**53, 2**53 + 9, 3), (2**62, 0, -(2**60))])
    )


def test_floats_that_are_then_cut():
    """Diffusion models pick their time steps so."""
    spans = [(0, 999, 28), (999, 0, 10), (0, 999, 1000), (-3, 4, 50), (0, 63, 10), (0, 299, 24)]
    assert_equal_on_both(
        [lambda device, each=each: torch.linspace(*each, device=device).long() for each in spans]
    )


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="the CPU's kernel has no FMA"
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_random_spans_agree_to_the_last_bit(dtype):
    draw = random.Random(0)
    ends = [(draw.randint(-999, 999), draw.uniform(-1, 1) * 10 ** draw.randint(0, 9)) for _ in range(60)]
    spans = [(*pair, draw.choice([3, 50, 1001])) for pair in ends]
    assert_equal_on_both(calls_of(torch.linspace, spans, dtype=dtype))


@pytest.mark.filterwarnings("ignore:torch.range")
@pytest.mark.parametrize("function", [torch.arange, torch.range])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.float32], ids=str)
def test_ranges(function, dtype):
    spans = [(0, 9, 3), (9, -4, -2), (3, 3, 1), (0.5, 9.5, 1.5), (-2.5, 4.75, 2.25), (7.5, 0, -1.5)]
    assert_equal_on_both(calls_of(function, spans, dtype=dtype))
