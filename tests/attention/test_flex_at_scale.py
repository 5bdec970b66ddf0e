"""`flex_attention` and `varlen_attn` in long, sharded and real models. An H100's programs are compiled, and not run."""

import pytest
import torch
from absent_gpu import cuda_compiler_installed
from on_devices import on_devices, sharded
from partitioned import TARGETS, Partitioned
from support import to_cpu
from test_flex import causal, dense
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import torch_xla
import torch_xla.debug.metrics as met

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:flex_attention called without")]


def flex_step(length):
    def step(query, key, value, slopes, documents):
        def mask(b, h, i, j):
            return (i >= j) & (documents[i] == documents[j])

        blocks = create_block_mask(mask, None, None, length, length, "xla")
        result = flex_attention(
            query, key, value, lambda s, b, h, i, j: s + slopes[h] * (j - i), blocks, enable_gqa=True
        )
        return torch.autograd.grad(result.float().square().sum(), (query, key, value, slopes))

    tensors = (weights(1, heads, length, 128) for heads in (16, 4, 4))
    return step, *tensors, weights(16), torch.empty(length, dtype=torch.int32, device="meta")


def varlen_step(length):
    def step(query, key, value, offsets):
        result = varlen_attn(query, key, value, offsets, offsets, length, length, window_size=(-1, 0))
        return torch.autograd.grad(result.float().square().sum(), (query, key, value))

    return (
        step,
        *(weights(length, 16, 128) for _ in range(3)),
        torch.empty(9, dtype=torch.int32, device="meta"),
    )


def weights(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)


@pytest.mark.parametrize("make_step", [flex_step, varlen_step])
def test_memory_is_linear_in_the_length_on_an_h100(make_step):
    with cuda_compiler_installed():
        short, long = (torch_xla.plan(*make_step(length)).temporary_bytes for length in (8192, 16384))
    print(f"{make_step.__name__}: {short / 2**20:.0f} and {long / 2**20:.0f} MiB")
    assert long <= 2.2 * short and long < 16 * 16384**2 / 4


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("length", [96, 1100])
@on_devices()
def test_it_stays_split_over_batch_and_heads(length, target):
    # No other size is 6, 20 or 40.
    tensors = [torch.randn(6, heads, length, 8, requires_grad=True) for heads in (40, 20, 20)]
    leaves = [sharded(x, "x", "y", None, None) for x in tensors]
    blocks = create_block_mask(causal, None, None, length, length, "xla")
    torch_xla.sync()

    def score(s, b, h, i, j):
        return s + (j - i) / (h + b + 9)

    def step():
        result = flex_attention(*leaves, score, blocks, enable_gqa=True)
        return result, *torch.autograd.grad(result, leaves, result)

    program = Partitioned(step, target)
    assert program.collectives == {}
    assert not {size for each in program.arrays if each.dtype == "f32" for size in each.dims} & {6, 20, 40}
    if target is None:
        last = [x[-1:].detach().requires_grad_() for x in tensors]
        result = dense(*last, lambda s, b, *at: score(s, b + 5, *at), causal)[0]
        expected = result, *torch.autograd.grad(result, last, result)
        torch.testing.assert_close([x[-1:] for x in to_cpu(step())], list(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_transformers_model_trains_with_it(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 50, "sliding_window": 9}
    tokens, is_token = torch.randint(50, (2, 40)), torch.arange(40) < torch.tensor([[40], [29]])

    def gradients(attention, device):
        torch.manual_seed(0)
        config = AutoConfig.for_model(
            family, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes
        )
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device)
        batch = tokens.to(device), is_token.long().to(device)
        loss = model(*batch, labels=torch.where(is_token, tokens, -100).to(device)).loss
        return to_cpu([loss, *torch.autograd.grad(loss, list(model.parameters()))])

    torch.testing.assert_close(gradients("flex_attention", "xla"), gradients("eager", "cpu"))
    assert met.executed_fallback_ops() == []
