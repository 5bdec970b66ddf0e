"""Operators that are compiled together give what they give one by one, but for rounding.

XLA's simplifier looks at several operators at once, which no test of one operator shows.
"""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, to_cpu, to_device

pytestmark = pytest.mark.compiled

# Each takes the chain so far, and two tensors that are new to it.
EXACT_LINKS = {
    "add": lambda x, a, b: x + a,
    "subtract": lambda x, a, b: a - x,
    "multiply": lambda x, a, b: x * a,
    "divide": lambda x, a, b: x / a,
    "divide by": lambda x, a, b: a / x,
    "divide by a quotient": lambda x, a, b: x / (a / b),
    "divide by a row": lambda x, a, b: x / a[:1],
    "divide by a number": lambda x, a, b: x / 41,
    "reciprocal": lambda x, a, b: x.reciprocal(),
    "square": lambda x, a, b: x * x,
    "less a product": lambda x, a, b: x - a * b,
    "scale": lambda x, a, b: x * 1e20,
    "shift": lambda x, a, b: x + 1e20,
    "mask": lambda x, a, b: x * (a > 0),
    "by ones": lambda x, a, b: x * torch.ones_like(x) + torch.zeros_like(x).neg(),
    "negate": lambda x, a, b: -x,
    "abs": lambda x, a, b: x.abs(),
    "view": lambda x, a, b: x.t().contiguous().flatten().view(x.shape[::-1]).t(),
    "join": lambda x, a, b: torch.cat([x, a])[: len(x)],
}
ROUNDING_LINKS = {
    "exp": lambda x, a, b: x.exp(),
    "times exp": lambda x, a, b: x * a.exp(),
    "over exp": lambda x, a, b: x / a.exp(),
    "log": lambda x, a, b: x.log(),
    "sqrt": lambda x, a, b: x.sqrt(),
    "rsqrt": lambda x, a, b: x.rsqrt(),
    "power": lambda x, a, b: x**2.5,
    "fourth power": lambda x, a, b: x**4,
    "inverse square": lambda x, a, b: x**-2,
}
LINKS = EXACT_LINKS | ROUNDING_LINKS
SHAPE = 16, 32
CHAINS_IN_A_PROGRAM = 16


def extreme_values():
    """Of every magnitude, and many where exp overflows or underflows."""
    exponents = torch.where(torch.rand(SHAPE) < 0.6, torch.rand(SHAPE) * 72 - 36, torch.rand(SHAPE) * 2.3)
    return 10**exponents * torch.where(torch.rand(SHAPE) < 0.3, -1, 1)


def run(chain, inputs, with_gradients, jitter=0.0):
    inputs = [x.clone().requires_grad_(with_gradients) for x in inputs]
    x = inputs[0]
    for name, a, b in zip(chain, inputs[1::2], inputs[2::2], strict=True):
        x = LINKS[name](x, a, b)
        if jitter and name in ROUNDING_LINKS:
            x = x * (1 + jitter * torch.randn(SHAPE))
    if not with_gradients:
        return [x]
    x.backward(torch.ones(SHAPE).to(x.device))
    return [leaf.grad for leaf in inputs if leaf.grad is not None]


def agree(x, y, rtol):
    return torch.isclose(x, y, rtol=rtol, atol=1e-36, equal_nan=True)


def on_cpu(chain, inputs, with_gradients):
    """Each result, and where it does not hang on the last bits of what came before."""
    # As XLA's devices do.
    assert torch.set_flush_denormal(True)
    try:
        results = run(chain, inputs, with_gradients)
        trials = [
            run(chain, [x * (1 + 1e-6 * torch.randn(SHAPE)) for x in inputs], with_gradients, 1e-6)
            for _ in range(12)
        ]
    finally:
        torch.set_flush_denormal(False)
    return [
        (result, agree(torch.stack(nearby), result, 1e-3).all(0))
        for result, *nearby in zip(results, *trials, strict=True)
    ]


def check(chains, with_gradients):
    inputs = [[extreme_values() for _ in range(1 + 2 * len(chain))] for chain in chains]
    compiled = to_cpu([run(*case, with_gradients) for case in zip(chains, to_device(inputs), strict=True)])
    wrong, compared = [], []
    for chain, values, results in zip(chains, inputs, compiled, strict=True):
        for actual, (expected, is_stable) in zip(results, on_cpu(chain, values, with_gradients), strict=True):
            compared.append(is_stable.float().mean())
            if (differs := is_stable & ~agree(actual, expected, 2e-3)).any():
                wrong.append(
                    f"{chain}: {actual[differs][0]} for {expected[differs][0]}, {differs.sum()} times"
                )
    assert not wrong, "\n".join(wrong)
    assert torch.stack(compared).mean() > 0.9


def seeds(quick, all):
    return [seed if seed < quick else pytest.param(seed, marks=pytest.mark.slow) for seed in range(all)]


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("seed", seeds(2, 20))
def test_random_chains_of_extreme_values_neither_overflow_nor_underflow(seed, with_gradients):
    choices = random.Random(seed)
    chains = [choices.choices(list(LINKS), k=choices.randint(2, 4)) for _ in range(CHAINS_IN_A_PROGRAM)]
    check(chains, with_gradients)


@pytest.mark.slow
@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("first", LINKS)
def test_every_pair_of_operators_does_the_same(first, with_gradients):
    check(list(itertools.product([first], LINKS)), with_gradients)


REWRITES = {
    "(a / b) / c": (lambda a, b, c: a / b / c, 1e30, 1e25, 1e25),
    "a / (b / c)": (lambda a, b, c: a / (b / c), 1e25, 2e25, 1e25),
    "log(exp(a))": (lambda a: a.exp().log(), 95),
    "exp(a) * exp(b)": (lambda a, b: a.exp() * b.exp(), 95, -50),
    "exp(a) / exp(b)": (lambda a, b: a.exp() / b.exp(), 95, 94),
    "a / exp(b)": (lambda a, b: a / b.exp(), 1e30, 88),
    "exp(a) ** b": (lambda a, b: a.exp() ** b, 95, 0.1),
    "a / b ** c": (lambda a, b, c: a / b**c, 1e38, 10, 38.2),
    "log(a ** b)": (lambda a, b: (a**b).log(), -2, 3),
    "sqrt(a * a)": (lambda a: (a * a).sqrt(), 1e25),
    "a / sigmoid(b) / c": (lambda a, b, c: a / (b.sigmoid() / c), 1e30, -40, 1e-17),
    "a * mask": (lambda a, b: a * (b > 0), torch.inf, -1),
    "mask @ a": (lambda a, b: (b > 0).float() @ a, torch.inf, -1),
    "mask / a": (lambda a, b: (b > 0) / a[0], 0, -1),
    "a * b - c * b": (lambda a, b, c: a * b - c * b, 1e25, 1e25, 1e25),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_rewrite_of_the_simplifier_changes_a_range(dtype):
    inputs = {
        name: [torch.full((8,), x, dtype=dtype) for x in numbers] for name, (_, *numbers) in REWRITES.items()
    }
    if dtype != torch.float32:
        del inputs["mask @ a"]
    assert_same_as_cpu(lambda given: {name: REWRITES[name][0](*x) for name, x in given.items()}, inputs)


def test_complex_quotients_keep_their_range():
    large = torch.full((4,), 1e25 + 0j)
    assert_same_as_cpu(lambda a, b, c: a / b / c * 1e20, large, large.clone(), large.clone())


def test_quotients_in_the_body_of_a_loop_keep_their_range(device):
    from torch_xla.experimental.scan import scan

    large = torch.full((3, 4), 1e25).to(device)
    _, rows = scan(lambda carry, row: (carry, carry / row / row), large[0] * 1e5, large)
    torch.testing.assert_close(rows.cpu(), torch.full((3, 4), 1e-20), rtol=1e-5, atol=0)


def test_quotients_that_are_exact_stay_so():
    counts = torch.arange(1.0, 200)

    def quotients(counts, white, mask):
        rows = counts[:, None].expand(-1, 8).contiguous()
        return {
            "means": torch.stack([counts[:size].sign().mean() for size in (41, 47, 55, 61, 82, 83, 97)]),
            "mean of a mask": mask.float().mean(),
            "share of a mask": mask.sum() / mask.numel(),
            "by a number": counts * 41 / 41,
            "by a column": rows / counts[:, None],
            "by a norm": counts / (counts * counts).sqrt(),
            "normalized": F.normalize(counts[:, None]),
            "pooled": F.avg_pool2d(white, 11).to(torch.uint8),
            "adaptively pooled": F.adaptive_avg_pool2d(white, 1).to(torch.uint8),
            "variance": white.var(),
            "loss": F.l1_loss(white, white - 1),
            "difference": counts.sqrt() * 0.1 - counts.sqrt() * 0.1,
        }

    white, mask = torch.full((1, 1, 11, 11), 255.0), torch.ones(41, dtype=torch.bool)
    assert_same_as_cpu(quotients, counts, white, mask, rtol=0, atol=0)


def test_a_contrastive_loss_at_a_low_temperature_has_the_cpus_gradient():
    def gradient(anchors, positives):
        anchors = anchors.clone().requires_grad_()
        similarities = torch.exp(F.cosine_similarity(anchors[:, None], positives[None], dim=-1) / 0.02)
        torch.log(similarities.diag() / similarities.sum(1)).mean().neg().backward()
        return anchors.grad

    assert_same_as_cpu(gradient, *(1 + 0.2 * torch.randn(2, 6, 12)), rtol=1e-3, atol=1e-5)
