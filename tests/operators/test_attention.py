"""Attention outside the fused form's reach, and its second derivative."""

import pytest
import torch
from support import to_cpu, to_device
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def with_gradients(*inputs, **options):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = functional.scaled_dot_product_attention(*leaves, **options)
    return result, *torch.autograd.grad(result.square().sum(), [x for x in leaves if x.requires_grad])


CASES = {
    "small": lambda: ([torch.randn(2, 2, 5, 8) for _ in range(3)], {"is_causal": True}),
    "three dimensions": lambda: ([torch.randn(2, 40, 32) for _ in range(3)], {"scale": 0.3}),
    "narrower values": lambda: ([torch.randn(1, 2, 40, n) for n in (32, 32, 8)], {}),
    "learned bias": lambda: ([*(torch.randn(1, 2, 40, 32) for _ in range(3)), torch.randn(2, 40, 40)], {}),
    "a row masked out": lambda: (
        [*(torch.randn(2, 6, 8) for _ in range(3)), torch.ones(6, 6).tril(-1).bool()],
        {},
    ),
    "shared heads": lambda: ([torch.randn(1, n, 6, 8) for n in (4, 2, 2)], {"enable_gqa": True}),
    "fused": lambda: ([torch.randn(1, 2, 40, 32) for _ in range(3)], {"is_causal": True}),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", CASES)
def test_16_bit_attention_is_within_a_few_roundings_of_the_exact_one(case, dtype):
    inputs, options = CASES[case]()
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    exact = with_gradients(*(x.double() if x.is_floating_point() else x for x in inputs), **options)
    for found, wanted in zip(to_cpu(with_gradients(*to_device(inputs), **options)), exact, strict=True):
        assert found.dtype == dtype
        assert (found - wanted).abs().max() <= 3 * torch.finfo(dtype).eps * wanted.abs().max()


def test_large_scores_are_not_rounded_to_16_bits():
    """The scores are 1024 and 1025, which bfloat16 cannot tell apart."""
    query, key = torch.tensor([[[32.0, 1.0]]]), torch.tensor([[[32.0, 0.0], [32.0, 1.0]]])
    inputs = [x.bfloat16() for x in (query, key, torch.eye(2)[None])]
    result = functional.scaled_dot_product_attention(*to_device(inputs), scale=1.0)
    torch.testing.assert_close(result.cpu()[0, 0], torch.tensor([0.0, 1.0]).softmax(0).bfloat16())


def test_dropout_zeroes_some_weights_and_scales_the_rest():
    zeros = torch.zeros(1, 64, 8, dtype=torch.bfloat16, device="xla")
    weights = functional.scaled_dot_product_attention(
        zeros, zeros, torch.eye(64).to(zeros)[None], dropout_p=0.5
    ).cpu()
    assert weights.unique().tolist() == [0, 2 / 64] and 0.45 < (weights == 0).float().mean() < 0.55


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.ones(40, 40).triu().bool()}])
def test_the_fused_form_has_a_second_derivative(options):
    def penalty_gradients(inputs, options):
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = functional.scaled_dot_product_attention(*leaves, **options)
        grads = torch.autograd.grad(result.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().mean() for grad in grads), leaves)

    inputs = [torch.randn(1, 2, 40, 32) for _ in range(3)]
    with sdpa_kernel(SDPBackend.MATH):
        expected = penalty_gradients(inputs, options)
    torch.testing.assert_close(to_cpu(penalty_gradients(*to_device((inputs, options)))), expected)


@pytest.fixture
def as_on_accelerators(monkeypatch):
    monkeypatch.setenv("LAZULI_KERNELS", "0")


@pytest.mark.compiled
@pytest.mark.usefixtures("as_on_accelerators")
@pytest.mark.parametrize("is_causal", [False, True])
def test_large_scores_leave_the_result_and_the_query_and_key_gradients_as_accurate_as_the_cpus(is_causal):
    """The logsumexp is near 100, so its rounding keeps the weights that follow from it from adding up to 1."""
    inputs = [6 * torch.randn(32, 4, length, 8) for length in (3, 6, 6)]
    exact = with_gradients(*(x.double() for x in inputs), is_causal=is_causal)
    on_cpu = with_gradients(*inputs, is_causal=is_causal)
    on_device = to_cpu(with_gradients(*to_device(inputs), is_causal=is_causal))
    for found, bound, wanted in list(zip(on_device, on_cpu, exact, strict=True))[:3]:
        error, cpus_error = ((x - wanted).abs().mean().item() for x in (found, bound))
        assert error <= 2 * cpus_error


@pytest.mark.compiled
@pytest.mark.usefixtures("as_on_accelerators")
def test_queries_whose_keys_all_have_the_lowest_bias_get_the_gradients_of_the_cpus_fused_form():
    inputs, bias = [torch.randn(1, 2, 40, 32) for _ in range(3)], torch.zeros(40, 40)
    bias[:7] = torch.finfo(torch.float32).min
    found = with_gradients(*to_device(inputs), attn_mask=to_device(bias))
    torch.testing.assert_close(to_cpu(found), with_gradients(*inputs, attn_mask=bias))
