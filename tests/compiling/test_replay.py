"""A graph that has not recurred runs on PyTorch's CPU kernels, and gives what its program would."""

import os
import random
from unittest import mock

import plugin_under_test
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import compiles, executions, make_graph_new, replays, run_python, to_cpu, to_device

import torch_xla
import torch_xla.debug.metrics as met

pytestmark = [
    pytest.mark.usefixtures("by_default"),
    pytest.mark.skipif(plugin_under_test.DEVICE != "CPU", reason="only the CPU plugin replays"),
]


def replayed_and_compiled(function, *args):
    results = []
    for mode in ("auto", "always"):
        with mock.patch.dict(os.environ, LAZULI_COMPILE=mode):
            torch.manual_seed(7)
            met.clear_all()
            _novelty = make_graph_new()
            result = function(*to_device(args))
            torch_xla.sync()
            results.append(to_cpu(result))
            assert (replays(), compiles()) == ((1, 0) if mode == "auto" else (0, 1))
    return results


def test_a_new_graph_is_replayed_and_counted_as_such():
    x = torch.randn(5, 3)
    _novelty = make_graph_new()
    result = (x.to("xla").sin() @ x.T.to("xla")).cpu()
    torch.testing.assert_close(result, x.sin() @ x.T, rtol=0, atol=0)
    assert (replays(), compiles(), executions(), met.executed_fallback_ops()) == (1, 0, 0, [])


def add_to_row(x, y):
    x[1].add_(y[2])
    return x


def write_transposed(x, y):
    y.t().copy_(x * 0.5)
    return y[:, 1:2].expand(4, 4).clone()


def normalize(x, y):
    return F.batch_norm(x, y[0], y[1].abs_(), training=True)


STEPS = [
    lambda x, y: x + y,
    lambda x, y: x.add_(y.clone(), alpha=-2),
    lambda x, y: x.mul_(0.25),
    lambda x, y: (x @ y.t()).tanh(),
    lambda x, y: x.t(),
    lambda x, y: x.detach(),
    lambda x, y: x.clone(),
    lambda x, y: x.softmax(0),
    lambda x, y: F.dropout(x, 0.25),
    lambda x, y: torch.rand_like(x),
    lambda x, y: torch.cat([x[:1], y[1:]]),
    lambda x, y: torch.mul(x.clone(), 3, out=y),
    lambda x, y: x.fill_(2),
    lambda x, y: x.index_select(0, torch.arange(3, -1, -1, device=x.device)),
    lambda x, y: x.view(torch.int32).bitwise_or(0).view(torch.float32),
    lambda x, y: x.double().cumsum(1).float(),
    lambda x, y: x * torch.tensor(1.5),
    add_to_row,
    write_transposed,
    lambda x, y: normalize(x, y.clone()),
]


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from(STEPS), st.integers(1, 4), st.integers(1, 4), st.booleans()),
        min_size=3,
        max_size=12,
    )
)
def test_both_paths_give_the_same_values_and_aliasing(steps):
    def program(*tensors):
        live = list(tensors)
        for step, i, j, drops in steps:
            live.append(step(live[-min(i, len(live))], live[-min(j, len(live))]))
            if drops:
                del live[-2]
        return live

    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(4, 4, generator=generator) for _ in range(3)]
    torch.testing.assert_close(*replayed_and_compiled(program, *inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (3, 5), (2, 1031), (0, 2)])
def test_random_bits_are_the_same(shape):
    def draws(x):
        return [
            F.dropout(x, 0.3),
            F.dropout(x.bfloat16(), 0.1),
            torch.native_dropout(x, 0.4, True),
            torch.rand_like(x),
            x.new_empty(shape[::-1]).permute(*range(len(shape))[::-1] or [()]).bernoulli_(0.6),
        ]

    torch.testing.assert_close(*replayed_and_compiled(draws, torch.randn(shape)), rtol=0, atol=0)


def test_only_the_operator_that_cannot_be_replayed_is_compiled():
    def draw():
        torch.manual_seed(3)
        _novelty = make_graph_new()
        return torch.randn(3, 19, device="xla").abs().neg().cpu()

    mixed = draw()
    assert (replays(), executions()) == (1, 1)
    torch.testing.assert_close(mixed, torch_xla.compile(draw)(), rtol=0, atol=0)


def test_a_fault_in_a_replay_names_its_operator_and_spares_the_rest():
    table, index = torch.ones(3, 11).to("xla"), torch.tensor([5]).to("xla")
    table.add_(1)
    found = F.embedding(index, table)
    with pytest.raises(IndexError, match="embedding"):
        found.cpu()
    assert table.cpu().eq(2).all()


def test_a_write_in_place_does_not_reach_an_earlier_copy():
    x = torch.ones(13).to("xla") * 2
    torch_xla.sync()
    copy, view = x.clone(), x[:4].clone()
    x.add_(1)
    torch_xla.sync()
    x.add_(1)
    assert [tensor.cpu().max().item() for tensor in (x, copy, view)] == [4, 2, 2]


def test_a_replay_is_hidden_from_autocast_and_modes():
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    x = torch.randn(17, 17)
    product = x.to("xla") @ x.to("xla")
    with torch.autocast("cpu", torch.bfloat16), Watcher():
        torch_xla.sync()
    assert (seen, compiles()) == ([], 0)
    torch.testing.assert_close(product.cpu(), x @ x)


def train(lengths, width):
    model = torch.nn.Sequential(torch.nn.Linear(width, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1)).to(
        "xla"
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for length in lengths:
        model(torch.randn(length, width).to("xla")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        yield


def test_a_fixed_loop_is_on_its_program_by_the_fourth_step():
    counts = [(replays(), compiles(), executions()) for _ in train([6] * 8, width=23)]
    assert counts[3][:2] == counts[-1][:2] and counts[-1][1] == 1
    assert counts[-1][2] - counts[2][2] == 5


def test_random_lengths_compile_next_to_nothing():
    list(train(random.Random(0).choices(range(16, 80), k=100), width=29))
    assert compiles() <= 1


def test_a_few_bucketed_lengths_all_get_compiled():
    counts = [replays() for _ in train(random.Random(0).choices([8, 16, 32], k=80), width=31)]
    assert compiles() == 3 and counts[50] == counts[-1]


def test_a_step_under_compile_uses_the_compiler_at_once():
    torch_xla.compile(lambda: make_graph_new())()
    assert (replays(), compiles()) == (0, 1)


@pytest.mark.slow
def test_a_seeded_run_repeats_bit_for_bit():
    program = """
        import random, torch, torch_xla
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(9, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1)).to("xla")
        optimizer = torch.optim.Adam(model.parameters())
        for length in random.Random(0).choices([5, 5, 5, 9], k=30):
            model(torch.randn(length, 9).to("xla")).square().sum().backward()
            optimizer.step()
            torch_xla.sync()
        print(model[0].weight.tolist())
    """
    assert run_python(program).stdout == run_python(program).stdout


def test_generating_text_compiles_few_programs():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=16, n_layer=2, n_head=2)).eval()
    prompt = torch.randint(99, (1, 5))
    options = {"max_new_tokens": 40, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    model.to("xla")
    for cache in ("dynamic", "dynamic", "static"):
        met.clear_all()
        tokens = model.generate(prompt.to("xla"), cache_implementation=cache, **options)
        assert tokens.cpu().tolist() == expected.tolist()
        assert compiles() <= 3


def test_the_like_pieces_of_one_long_graph_do_not_count_as_its_return():
    x = torch.zeros(3).to("xla")
    for _ in range(50_000):
        x = x + 1
    assert (x.tolist(), compiles()) == ([50_000] * 3, 0)


def test_dozens_of_small_reads_do_not_hide_that_a_step_recurs():
    weights, metrics = torch.ones(37).to("xla"), [torch.ones(100 + i).to("xla") for i in range(40)]
    for _ in range(3):
        for _ in range(20):
            weights.mul_(0.5).add_(1)
        torch_xla.sync()
        assert [metric.sum().item() for metric in metrics] == list(range(100, 140))
    assert (compiles(), executions()) == (1, 2)
