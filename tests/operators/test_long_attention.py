"""Attention over long sequences: the blocked form, the CPU's kernels, and all that `lazuli::attention` takes."""

import math

import pytest
import torch
from support import assert_same_as_cpu, to_cpu, to_device
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

attend = functional.scaled_dot_product_attention
# Neither is a multiple of its blocks' size.
QUERIES, KEYS = 1030, 1201


@pytest.fixture(params=["blocks", "kernels"])
def form(request, monkeypatch):
    monkeypatch.setenv("LAZULI_KERNELS", str(request.param == "kernels"))


def with_gradients(function, *inputs, **options):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*leaves, **options)
    return result, *torch.autograd.grad(result.square().sum(), [x for x in leaves if x.requires_grad])


def assert_near_exact(function, inputs, exact_function=None, roundings=20):
    """Within so many roundings of the largest element, or as near as PyTorch's own kernels come."""
    found = to_cpu(with_gradients(function, *to_device(inputs)))
    assert met.executed_fallback_ops() == []
    doubles = [x.double() if x.is_floating_point() else x for x in inputs]
    exact, on_cpu = (with_gradients(exact_function or function, *each) for each in (doubles, inputs))
    for got, wanted, pytorchs in zip(found, exact, on_cpu, strict=True):
        assert got.shape == wanted.shape and got.dtype == inputs[0].dtype
        bound = roundings * torch.finfo(got.dtype).eps * wanted.abs().max()
        assert (got - wanted).abs().max() <= max(bound, (pytorchs - wanted).abs().max())


def arrays(queries=QUERIES, keys=KEYS, batch=(1, 2), key_batch=None, value_size=8):
    key_batch = batch if key_batch is None else key_batch
    return [
        torch.randn(*batch, queries, 8),
        torch.randn(*key_batch, keys, 8),
        torch.randn(*key_batch, keys, value_size),
    ]


def hiding_rows():
    """A query that sees nothing, and one that sees nothing until the last block."""
    mask = torch.rand(QUERIES, KEYS) < 0.7
    mask[3], mask[-1, :-2] = False, False
    return mask


slow = pytest.mark.slow
CASES = [
    pytest.param(lambda: (arrays(), {}), id="plain", marks=slow),
    pytest.param(lambda: (arrays(), {"is_causal": True}), id="causal"),
    pytest.param(lambda: (arrays(1536, 1536), {"is_causal": True}), id="whole blocks", marks=slow),
    pytest.param(lambda: (arrays(2100, 600), {"is_causal": True}), id="more queries", marks=slow),
    pytest.param(lambda: (arrays(130, 8200), {"scale": 0.1}), id="one block of queries", marks=slow),
    pytest.param(lambda: (arrays(8200, 130), {"is_causal": True}), id="one block of keys", marks=slow),
    pytest.param(lambda: ([*arrays(), hiding_rows()], {}), id="boolean mask"),
    pytest.param(
        lambda: ([*arrays(batch=(2, 2)), torch.rand(2, 1, 1, KEYS) < 0.5], {}), id="padding", marks=slow
    ),
    pytest.param(lambda: ([*arrays(), torch.randn(2, QUERIES, KEYS)], {}), id="learned bias"),
    pytest.param(lambda: ([*arrays(), torch.randn(1, KEYS)], {}), id="learned for each key", marks=slow),
    pytest.param(lambda: (arrays(batch=(2, 4), key_batch=(2, 2)), {"enable_gqa": True}), id="shared heads"),
    pytest.param(lambda: (arrays(batch=(2, 2), key_batch=(1, 1)), {}), id="broadcast keys", marks=slow),
    pytest.param(lambda: (arrays(batch=(1,), key_batch=(2, 2)), {}), id="broadcast queries", marks=slow),
    pytest.param(lambda: (arrays(batch=(), value_size=5), {}), id="matrices and narrow values", marks=slow),
    pytest.param(
        lambda: ([*arrays(batch=(2, 2, 1)), torch.rand(2, 1, 1, KEYS) < 0.5], {}),
        id="five dimensions",
        marks=slow,
    ),
    pytest.param(
        lambda: ([torch.randn(1, n, QUERIES, 8) for n in (6, 2, 3)], {"enable_gqa": True}),
        id="keys and values shared differently",
        marks=slow,
    ),
]


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_pytorchs(case, form):
    inputs, options = case()
    assert_near_exact(lambda *x: attend(*x, **options), inputs)


def test_queries_whose_keys_all_have_the_lowest_bias_get_the_gradients_of_a_mean(form):
    bias = torch.randn(QUERIES, KEYS)
    bias[:7] = torch.finfo(torch.float32).min
    assert_near_exact(attend, [*arrays(), bias])


def positions(x):
    return torch.arange(QUERIES, device=x.device)[:, None], torch.arange(KEYS, device=x.device)


MADE_MASKS = {
    "expanded": lambda x: (x > 0)[None, None].expand(1, 1, QUERIES, KEYS),
    "causal with padding": lambda x: x.new_ones(QUERIES, KEYS, dtype=torch.bool).tril(200) & (x > -1),
    "transposed": lambda x: (positions(x)[1][:, None] % 7 != positions(x)[0].mT % 3).mT,
    "learned slopes": lambda x: -x[:2, None, None].square() * torch.sub(*positions(x)).abs() / KEYS,
    "with no formula": lambda x: x.expand(QUERIES, KEYS).cumsum(0) / QUERIES,
}


@pytest.mark.parametrize("name", MADE_MASKS)
def test_a_mask_that_the_step_makes_is_right_in_each_block(name, monkeypatch):
    monkeypatch.setenv("LAZULI_KERNELS", "0")

    def function(query, key, value, x):
        return attend(query, key, value, MADE_MASKS[name](x)) + x[0]

    assert_near_exact(function, [*arrays(), torch.randn(KEYS)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=slow)])
def test_16_bits_are_within_a_few_roundings(dtype, form):
    inputs = [x.to(dtype) for x in arrays(batch=(1, 4), key_batch=(1, 2))]
    assert_near_exact(lambda *x: attend(*x, is_causal=True, enable_gqa=True), inputs, roundings=3)


@slow
def test_float64_keeps_its_digits():
    assert_near_exact(lambda *x: attend(*x, is_causal=True), [x.double() for x in arrays()], roundings=100)


@pytest.mark.parametrize("length", [40, QUERIES])
def test_a_mask_and_causality_combine_as_in_pytorchs_fused_kernels(length, form):
    inputs = [*(torch.randn(1, 2, length, 32) for _ in range(3)), torch.rand(length, length) < 0.5]
    assert_near_exact(lambda *x: attend(*x, is_causal=True), inputs, lambda *x: attend(*x[:3], x[3].tril()))


@pytest.mark.compiled
def test_only_long_sequences_take_a_loop(monkeypatch):
    monkeypatch.setenv("LAZULI_KERNELS", "0")

    def has_loop(queries, keys):
        return "stablehlo.while" in xm.get_stablehlo([attend(*to_device(arrays(queries, keys)))])

    assert has_loop(1025, 1024) and not has_loop(1024, 1024) and not has_loop(1, 2**21)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert has_loop(2048, 2048)
    with sdpa_kernel(SDPBackend.MATH):
        assert not has_loop(2048, 2048)


def with_dropout(query, key, value):
    torch.manual_seed(1)
    return attend(query, key, value, dropout_p=0.25, is_causal=True)


def kept_by_dropout():
    zeros = torch.zeros(1, 2, QUERIES, 8, device="xla")
    return with_dropout(zeros, zeros, torch.eye(QUERIES, device="xla").expand(1, 2, -1, -1)).cpu() != 0


def exact_with_dropout(kept):
    def exact(query, key, value):
        weights = attend(query, key, torch.eye(QUERIES).to(value), is_causal=True)
        return (weights * kept / 0.75) @ value

    return exact


def test_both_passes_drop_the_same_weights():
    kept = kept_by_dropout()
    assert kept.sum() / (QUERIES * (QUERIES + 1)) == pytest.approx(0.75, abs=0.002)
    # Other heads, and other blocks, have other numbers.
    below = kept[0, :, -344:, : 2 * 344].float()
    for first, second in below.unbind(0), below.chunk(2, dim=2):
        assert (first == second).float().mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.005)
    assert_near_exact(with_dropout, arrays(keys=QUERIES), exact_with_dropout(kept))


@slow
def test_each_call_drops_other_weights_and_a_checkpoint_the_same():
    inputs = to_device(arrays())

    def dropping(*x):
        return attend(*x, dropout_p=0.5)

    torch.manual_seed(3)
    first, second = with_gradients(dropping, *inputs), dropping(*inputs)
    torch.manual_seed(3)
    again = with_gradients(lambda *x: checkpoint(dropping, *x, use_reentrant=False), *inputs)
    torch.testing.assert_close(to_cpu(again), to_cpu(first))
    assert not torch.equal(first[0].cpu(), second.cpu())
    assert attend(*inputs, dropout_p=1.0).cpu().count_nonzero() == 0


@slow
def test_there_is_a_second_derivative():
    def penalty(function):
        def of_gradients(*leaves):
            grads = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
            return torch.cat([grad.flatten() for grad in grads])

        return of_gradients

    exact = penalty(exact_with_dropout(kept_by_dropout()))
    assert_near_exact(penalty(with_dropout), arrays(keys=QUERIES), exact, roundings=50)


@slow
def test_torch_func_differentiates_it_in_both_modes():
    def function(x):
        return attend(x, x, x, is_causal=True).square().sum()

    def forward_mode(x):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
            return torch.autograd.forward_ad.unpack_dual(function(dual)).tangent

    x = torch.randn(1, 2, QUERIES, 8)
    assert_same_as_cpu(torch.func.grad(function), x, atol=1e-4, rtol=1e-4)
    expected = torch.func.grad(function)(x.double()).sum()
    torch.testing.assert_close(forward_mode(x.to("xla")).cpu(), expected.float(), atol=0, rtol=1e-4)


@slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_keeps_the_operator_whole(dynamic):
    def function(*x):
        return attend(*x, is_causal=True, enable_gqa=True)

    compiled = torch.compile(function, backend="openxla", fullgraph=True, dynamic=dynamic)
    assert_near_exact(compiled, arrays(batch=(2, 4), key_batch=(2, 2)), function)
    assert met.counter_value("xla::attention_forward") and met.counter_value("xla::attention_backward")


def temporaries(length, make_mask=None, **options):
    def gradients(*inputs):
        return torch.autograd.grad(attend(*inputs, **options).sum(), inputs[:3])

    inputs = [torch.empty(1, 2, length, 32, device="meta", requires_grad=True) for _ in range(3)]
    masks = [make_mask(length, length, device="meta")] if make_mask else []
    return torch_xla.plan(gradients, *inputs, *masks, target=None).temporary_bytes


@pytest.mark.compiled
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"dropout_p": 0.1, "is_causal": True}, id="dropout"),
        pytest.param(
            {"make_mask": lambda *n, **to: torch.empty(n, dtype=torch.bool, **to)}, id="boolean mask"
        ),
        pytest.param({"make_mask": torch.empty}, id="additive mask", marks=slow),
    ],
)
def test_memory_is_linear_in_the_length(options, form):
    assert temporaries(8192, **options) <= 2.1 * temporaries(4096, **options)


def spelled_out(query, key, value, mask, query_segments, key_segments, ranges, *, is_causal, soft_cap):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = soft_cap * torch.tanh(query @ key.mT / math.sqrt(query.shape[3]) / soft_cap) + mask
    keys = torch.arange(key.shape[2])
    seen = (
        (query_segments[:, :, None] == key_segments[:, None])
        & (ranges[..., :1] <= keys)
        & (keys < ranges[..., 1:])
    )
    seen = (seen.tril() if is_causal else seen)[:, None]
    is_empty = ~seen.any(3, keepdim=True)
    scores = scores.masked_fill(~seen, -math.inf).masked_fill(is_empty, 0)
    result = scores.softmax(3).masked_fill(is_empty, 0) @ value
    return result, scores.logsumexp(3).masked_fill(is_empty[..., 0], -math.inf)


@pytest.mark.parametrize("is_causal", [pytest.param(False, marks=slow), True])
@pytest.mark.parametrize("length", [50, 2100])
def test_segments_ranges_a_soft_cap_and_the_logsumexp_combine(length, is_causal):
    positions = torch.arange(length)
    segments = torch.stack([positions * 3 // length, positions * 4 // length])
    ranges = torch.stack([positions - length // 3, positions + 9], 1)[None]
    ranges[0, 7] = 0
    inputs = [
        *arrays(length, length, (2, 2), (2, 1), 5),
        torch.randn(length),
        segments,
        segments.int(),
        ranges,
    ]

    def joined(function):
        def call(*x):
            result, logsumexp = function(*x, is_causal=is_causal, soft_cap=2.0)
            return torch.cat([result, logsumexp.nan_to_num(neginf=-7.0)[..., None]], 3)

        return call

    assert_near_exact(joined(torch.ops.lazuli.attention), inputs, joined(spelled_out))


def test_a_query_that_sees_no_key_has_no_logsumexp(form):
    _, logsumexp = torch.ops.lazuli.attention(*to_device([*arrays(), hiding_rows()]))
    assert logsumexp.cpu().isneginf().nonzero().tolist() == [[0, 0, 3], [0, 1, 3]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: attend(q, k[..., :4], v), "expected a query of the shape"),
        (lambda q, k, v: attend(q, k, v[:, :, 1:]), "expected a query of the shape"),
        (lambda q, k, v: attend(q, k, v, q.new_ones(QUERIES, 3)), "do not broadcast"),
        (lambda q, k, v: attend(q, k, v, dropout_p=1.5), "between 0 and 1"),
        (lambda q, k, v: torch.ops.lazuli.attention(q[0], k, v), r"\[batch, heads, positions, features\]"),
        (lambda q, k, v: torch.ops.lazuli.attention(q, k, v, key_ranges=q[0]), "key_ranges to be integers"),
        (lambda q, k, v: torch.ops.lazuli.attention(q, k, v, soft_cap=0.0), "soft_cap must be positive"),
    ],
)
def test_bad_arguments_raise_at_the_call(change, message):
    with pytest.raises(RuntimeError, match=message):
        change(*to_device(arrays()))
