"""Padding changes no value, gradient or random number. What the host pads with is NaN."""

import random

import pytest
import torch
import torch.nn.functional as F
from matrix_operations import OPERATIONS
from support import compiles, to_cpu, to_device

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla.experimental.buckets import mark_varying

pytestmark = pytest.mark.compiled


def padded_launches():
    return met.counter_value("PaddedLaunch") or 0


def run_random_program(seed, shape, device, marked=()):
    """Makes the same choices on either device, and for any shape."""
    choices = random.Random(seed)
    data = torch.randn(3, *shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    inputs = [each.to(device, copy=True).requires_grad_() for each in data]
    for dim in marked:
        mark_varying(inputs[0], dim)
    values = list(inputs)
    for name in choices.choices(list(OPERATIONS), k=5):
        values.append(OPERATIONS[name](values[-1], choices.choice(values)))
        if choices.random() < 0.1:
            torch_xla.sync()
    sum(value.sin().mean() for value in values).backward()
    return [tensor.detach().cpu() for tensor in (*values, *(each.grad for each in inputs))]


def seeds(quick, every):
    return [seed if seed < quick else pytest.param(seed, marks=pytest.mark.slow) for seed in range(every)]


@pytest.mark.parametrize("seed", seeds(6, 120))
def test_a_random_program_with_every_size_padded(seed, monkeypatch):
    monkeypatch.setenv("LAZULI_BUCKETS", "always")
    shape = random.Random(seed).choices([3, 4, 5, 6, 8, 9, 16], k=2)
    torch.testing.assert_close(run_random_program(seed, shape, "xla"), run_random_program(seed, shape, "cpu"))
    assert padded_launches() > 0


@pytest.mark.parametrize("seed", seeds(2, 40))
def test_a_random_program_at_sizes_that_share_programs(seed):
    choices = random.Random(seed)
    marked = choices.choice([(0,), (1,), (0, 1)])
    for _ in range(5):
        shape = [choices.randint(5, 24) if dim in marked else 6 for dim in range(2)]
        found = run_random_program(1000 + seed, shape, "xla", marked)
        torch.testing.assert_close(found, run_random_program(1000 + seed, shape, "cpu"))


def attention(x, **options):
    heads = x.unflatten(2, (2, -1)).transpose(1, 2).repeat(1, 1, 1, 16)
    return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), **options)


def last_and_shifted(x):
    return x[:, -1] + (x[:, 1:] * x[:, :-1]).sum(1)


def write_last(x):
    x = x.clone()
    x[:, -2:] = x[:, :2] * 3
    return x


def by_position(x):
    return torch.arange(x.shape[1], device=x.device)


# Of an array of the shape [3, length, 8].
OVER_A_LENGTH = {
    "mean": lambda x: x.mean(1) + x.mean() + x.var(1),
    "extremes": lambda x: (x.amax(1), x.argmin(1), x.flatten(0, 1).argmax(0), (x > 2).any(1)),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(1) + x.logsumexp(1, keepdim=True),
    "linear and norm": lambda x: F.layer_norm(
        F.linear(x, x[0, :4], x[1, 0, :4]), [4], x[0, 0, :4], x[0, 1, :4]
    ),
    "slices": last_and_shifted,
    "write": write_last,
    "cat": lambda x: torch.cat([x[:, :1], x, x[:, :2].exp()], 1),
    "cat of two lengths": lambda x: torch.cat([x, x[:, 1:].exp()], 1),
    "pad and flip": lambda x: F.pad(x, (0, 0, 1, 2), value=2.0).flip(1),
    "cumsum and sort": lambda x: x.cumsum(1).sort(1).values,
    "index": lambda x: x[:, by_position(x) // 2 - 1],
    "cross entropy": lambda x: F.cross_entropy(
        x.flatten(0, 1), x.detach().argmin(2).flatten(), ignore_index=3
    ),
    "triangle": lambda x: (x @ x.mT).tril().sum(1),
    "attention": attention,
    "causal attention": lambda x: attention(x, is_causal=True),
    "masked attention": lambda x: attention(
        x, attn_mask=x[:, None, None, :, 0] > x[:, None, :, None, 1].clamp(max=0)
    ),
    "convolution": lambda x: F.conv1d(x.mT, x[:, :4].mT[..., :3], padding=1),
    "pooling": lambda x: F.max_pool1d(x.mT, 3, 1),
    "batch norm": lambda x: F.batch_norm(x.mT, None, None, training=True, eps=0.5),
    "top k": lambda x: x.flatten(0, 1).topk(2).values,
}


def with_gradient(function, x):
    x = x.requires_grad_()
    results = function(x)
    results = results if isinstance(results, tuple) else (results,)
    results[0].sin().sum().backward()
    return [each.detach() for each in (*results, x.grad)]


@pytest.mark.parametrize("name", OVER_A_LENGTH)
def test_one_program_serves_a_bucket(name):
    """A second may be needed to learn which numbers follow the length."""
    counts = []
    for length in (23, 29, 32, 18, 31, 25):
        x = torch.randn(3, length, 8)
        found = to_cpu(with_gradient(OVER_A_LENGTH[name], mark_varying(x.to("xla"), 1, [40])))
        torch.testing.assert_close(found, with_gradient(OVER_A_LENGTH[name], x), rtol=1e-4, atol=1e-4)
        counts.append(compiles())
    assert counts[1] == counts[-1] <= 2
    assert padded_launches() == 6


def draws(x):
    return [
        F.dropout(x, 0.3),
        F.dropout(x.flatten(0, 1).t(), 0.5),
        torch.rand_like(x),
        torch.randn_like(x),
        torch.randint_like(x, 1000),
        attention(x, dropout_p=0.2),
    ]


@pytest.mark.parametrize("kernels", ["0", "1"])
def test_random_numbers_are_those_of_the_true_shape(monkeypatch, kernels):
    monkeypatch.setenv("LAZULI_KERNELS", kernels)
    x, results = torch.randn(3, 11, 8), []
    for mode in "auto", "never":
        monkeypatch.setenv("LAZULI_BUCKETS", mode)
        torch.manual_seed(1)
        results.append(to_cpu(draws(mark_varying(x.to("xla"), 1))))
    torch.testing.assert_close(results[0][:-1], results[1][:-1], rtol=0, atol=0)
    torch.testing.assert_close(results[0][-1], results[1][-1])
    assert padded_launches() == 1


def test_an_index_in_the_padding_is_out_of_range():
    for length in (9, 12, 10):
        table = mark_varying(torch.arange(length).to("xla"), 0)
        assert table[torch.tensor([-1, 2]).to("xla")].tolist() == [length - 1, 2]
        with pytest.raises(IndexError, match="a size that varies"):
            table[torch.tensor([0, length]).to("xla")].cpu()


def test_an_operator_that_cannot_be_padded_is_compiled_alone(monkeypatch, capsys):
    monkeypatch.setenv("PT_XLA_DEBUG", "1")

    def step(x):
        return torch.fft.rfft(x.exp().cumsum(1), norm="backward").abs().square().mean(1).sqrt()

    for length in range(20, 34, 2):
        before, x = compiles(), torch.randn(2, length)
        torch.testing.assert_close(step(mark_varying(x.to("xla"), 1)).cpu(), step(x))
    assert compiles() == before + 1
    assert "(aten::_fft_r2c) cannot be padded" in capsys.readouterr().err


def test_a_padded_tensor_serves_every_reader(tmp_path):
    x = torch.randn(3, 7, 2)
    expected = x.exp().flatten(0, 1)

    def padded():
        result = mark_varying(x.to("xla"), 1).flatten(0, 1).exp()
        torch_xla.sync()
        return result

    torch.testing.assert_close(padded().cpu(), expected)
    torch.testing.assert_close(padded()[8:, 1].cpu(), expected[8:, 1])
    torch.testing.assert_close(torch.from_dlpack(torch_xla.utils.dlpack.to_dlpack(padded())), expected)
    torch.testing.assert_close(padded().histogram(3).hist.cpu(), expected.histogram(3).hist)
    with pytest.MonkeyPatch.context() as patch:
        kept = padded()
        patch.setenv("LAZULI_BUCKETS", "never")
        torch.testing.assert_close(kept.sum(0).cpu(), expected.sum(0))
        patch.setenv("LAZULI_COMPILE", "auto")
        torch.testing.assert_close(kept.add_(1).prod(1).cpu(), (expected + 1).prod(1))
    assert padded_launches() == 5


def test_a_checkpoint_is_padded_too():
    def step(x):
        return torch.utils.checkpoint.checkpoint(
            lambda x: x.softmax(1).square(), x.exp(), use_reentrant=False
        )

    for length in (9, 13, 11):
        x = torch.randn(2, length)
        found = to_cpu(with_gradient(step, mark_varying(x.to("xla"), 1)))
        torch.testing.assert_close(found, with_gradient(step, x))
    assert (compiles(), padded_launches()) == (1, 3)


@pytest.mark.slow
def test_long_attention_is_padded_and_still_blocked():
    for length in (1100, 1250, 1181):
        x = torch.randn(1, length, 4) / 2
        found = to_cpu(with_gradient(attention, mark_varying(to_device(x), 1)))
        torch.testing.assert_close(found, with_gradient(attention, x), rtol=1e-4, atol=1e-4)
    assert (compiles(), padded_launches()) == (1, 3)
