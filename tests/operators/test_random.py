"""Random operators draw another stream than the CPU's, so they are tested by their statistics."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import compiles

import torch_xla
import torch_xla.debug.metrics as met

COUNT = 20_000

# Kolmogorov and Smirnov's bound on the distance between two samples of one distribution, and the bound on the
# correlation of independent samples. Each is passed with a chance of 1 - 1e-6.
LARGEST_DISTANCE = math.sqrt(-math.log(1e-6 / 2) / COUNT)
LARGEST_CORRELATION = 4.9 / math.sqrt(COUNT)

WEIGHTS = [0.5, 0.0, 3.0, 1.5, 0.25]

# Each makes COUNT draws, given as many ones.
DRAWS = {
    "rand": torch.rand_like,
    "rand_bfloat16": lambda x: torch.rand_like(x.bfloat16()),
    "uniform": lambda x: x.double().uniform_(-2, 5),
    "randn": torch.randn_like,
    "randn_complex": lambda x: torch.randn_like(x.cfloat()).imag,
    "normal": lambda x: x.normal_(3, 0.5),
    "normal_of_tensors": lambda x: torch.normal(x * 3, x * 2),
    "normal_of_a_mean": lambda x: torch.normal(x * 3, 2.0),
    "normal_of_a_deviation": lambda x: torch.normal(3.0, x * 2),
    "log_normal": lambda x: x.log_normal_(1, 0.5),
    "exponential": lambda x: x.exponential_(3),
    "cauchy": lambda x: x.cauchy_(1, 2),
    "geometric": lambda x: x.geometric_(0.2),
    "bernoulli": lambda x: x.bernoulli_(0.3),
    "bernoulli_of_a_tensor": lambda x: torch.bernoulli(x * 0.8),
    "randint": lambda x: torch.randint_like(x.long(), -3, 9),
    "random_int8": lambda x: x.to(torch.int8).random_(),
    "random_int64": lambda x: x.long().random_(-(2**63), None),
    "randperm": lambda x: torch.randperm(COUNT, device=x.device),
    "dropout": lambda x: F.dropout(x, 0.2).round(decimals=3),
    "native_dropout": lambda x: torch.native_dropout(x, 0.75, True)[0],
    "rrelu": lambda x: F.rrelu(-x, 0.1, 0.6, training=True),
    "multinomial": lambda x: x.new_tensor(WEIGHTS).multinomial(COUNT, replacement=True),
    "multinomial_once": lambda x: (x[:, None] * x.new_tensor(WEIGHTS)).multinomial(1)[:, 0],
    "multinomial_third": lambda x: (x[:, None] * x.new_tensor(WEIGHTS)).multinomial(3)[:, 2],
    "poisson_small": lambda x: torch.poisson(x * 9.5),
    "poisson_large": lambda x: torch.poisson(x * 12),
    "binomial_small": lambda x: torch.binomial(x * 7, x * 0.7),
    "binomial_large": lambda x: torch.binomial(x * 90, x * 0.2),
    "gamma_small": lambda x: torch._standard_gamma(x * 0.3),
    "gamma_large": lambda x: torch._standard_gamma(x * 4),
    "beta": lambda x: torch.distributions.Beta(x * 0.5, x * 2, validate_args=False).sample(),
}


def distance(first, second):
    """The largest gap between the samples' cumulative distributions."""
    points = torch.cat([first, second])
    below = [torch.searchsorted(sample.sort().values, points, right=True) for sample in (first, second)]
    return (below[0] - below[1]).abs().max().item() / COUNT


def correlation(first, second):
    """Of being above the mean rank, which heavy tails do not disturb."""
    ranks = [torch.searchsorted(sample.sort().values, sample.contiguous()) for sample in (first, second)]
    return torch.corrcoef(torch.stack(ranks).double())[0, 1].abs().item()


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_the_cpus_distribution_and_are_independent(name, device):
    def step():
        pair = [DRAWS[name](torch.ones(COUNT, device=device)) for _ in range(2)]
        return [draws.cpu().double() for draws in pair]

    (first, second), (next_step, _) = step(), step()
    assert met.executed_fallback_ops() == []
    assert compiles() <= 1
    assert distance(first, DRAWS[name](torch.ones(COUNT)).double()) < LARGEST_DISTANCE
    for other in (second, next_step, first.roll(1), second.roll(1)):
        assert correlation(first, other) < LARGEST_CORRELATION


def test_two_devices_with_their_own_seeds_are_independent():
    generators = [torch.Generator(f"xla:{rank}").manual_seed(rank) for rank in range(2)]
    draws = [
        torch.rand(COUNT, device=generator.device, generator=generator).cpu() for generator in generators
    ]
    assert correlation(*draws) < LARGEST_CORRELATION


def test_draws_without_replacement_do_not_repeat(device):
    for drawn in (torch.randperm(50, device=device), torch.rand(50, device=device).multinomial(50)):
        assert sorted(drawn.tolist()) == list(range(50))


def test_a_category_of_weight_zero_is_never_drawn(device):
    weights = torch.tensor([0.0, 1e-30, 0.0, 2e-30, 0.0], device=device)
    assert set(weights.multinomial(COUNT, replacement=True).tolist()) == {1, 3}
    assert set(weights.expand(COUNT, 5).multinomial(1).flatten().tolist()) == {1, 3}


def test_counts_at_the_ends_of_their_parameters(device):
    counts, chances = torch.tensor([[0.0, 50, 50], [0.5, 0, 1]], device=device)
    assert torch.binomial(counts, chances).tolist() == [0, 0, 50]
    assert torch.poisson(counts * 0).tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_uniform_draws_never_round_up_to_their_end(dtype, device):
    assert torch.rand(COUNT, dtype=dtype, device=device).max().item() < 1


@pytest.mark.parametrize("noisy", [F.dropout, lambda x: F.rrelu(x, training=True)])
def test_the_gradient_uses_the_forward_draw_even_after_a_sync(noisy, device):
    x = torch.full((100,), -1.0, device=device, requires_grad=True)
    y = noisy(x)
    torch_xla.sync()
    y.sum().backward()
    torch.testing.assert_close(x.grad.cpu(), -y.detach().cpu())
