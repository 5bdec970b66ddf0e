"""`flex_attention` gives the values and gradients of the same formula on the CPU, in one tile or in many."""

import math

import pytest
import torch
from support import compiles, to_cpu
from torch.nn.attention import flex_attention as fa
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    create_mask,
    flex_attention,
)

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla._internal.attention import flex_tiles

pytestmark = pytest.mark.filterwarnings(
    "ignore:flex_attention called without", "ignore:return_lse is deprecated"
)
slow = pytest.mark.slow
BATCH, HEADS, QUERIES, KEYS = 2, 4, 37, 50


@pytest.fixture(autouse=True)
def no_fallback():
    yield
    assert met.executed_fallback_ops() == []
    torch._dynamo.reset()


@pytest.fixture(params=["tiled", pytest.param("plain", marks=slow)])
def form(request, monkeypatch):
    if request.param == "tiled":
        for name, value in ("_MOST_PLAIN_SCORES", 0), ("_TILE", 16), ("_ALIGNMENT", 8):
            monkeypatch.setattr(flex_tiles, name, value)


def dense(query, key, value, score=None, mask=None, scale=None):
    """PyTorch's own has no backward pass on the CPU. Returns the result, the logsumexp and the largest score."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    at = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    seen = torch.ones_like(scores, dtype=torch.bool) if mask is None else mask(*at)
    scores = torch.where(seen, scores if score is None else score(scores, *at), -math.inf)
    is_blind = ~seen.any(-1)
    logsumexp = scores.masked_fill(is_blind[..., None], 0).logsumexp(-1).masked_fill(is_blind, -math.inf)
    return torch._safe_softmax(scores, -1) @ value, logsumexp, scores.amax(-1)


def operands(batch=BATCH, key_heads=HEADS, queries=QUERIES, keys=KEYS):
    shapes = (BATCH, queries, HEADS, 8), (batch, keys, key_heads, 8), (batch, keys, key_heads, 5)
    return [torch.randn(shape).transpose(1, 2) for shape in shapes]


def with_gradients(function, tensors, device):
    """Of a loss in which the result and the logsumexp have a part."""
    leaves = [x.detach().to(device).requires_grad_(x.is_floating_point()) for x in tensors]
    result, logsumexp, *rest = function(*leaves)
    loss = result.to(logsumexp.dtype).sin().sum() + logsumexp.clamp(min=-99).cos().sum()
    grads = torch.autograd.grad(loss, [x for x in leaves if x.requires_grad])
    return to_cpu([result, logsumexp, *rest, *grads])


def compare(tensors, functions, attend=flex_attention, block=12, **tolerances):
    """`functions(*captured)` returns the score and mask functions."""

    def on_device(query, key, value, *captured):
        score, mask = functions(*captured)
        blocks = mask and create_block_mask(mask, *query.shape[:3], key.shape[2], "xla", BLOCK_SIZE=block)
        aux = AuxRequest(lse=True, max_scores=True)
        result, aux = attend(query, key, value, score, blocks, enable_gqa=True, return_aux=aux)
        return result, *aux

    expected = with_gradients(lambda *x: dense(*x[:3], *functions(*x[3:])), tensors, "cpu")
    actual = with_gradients(on_device, tensors, "xla")
    torch.testing.assert_close(actual, expected, **tolerances or {"atol": 1e-4, "rtol": 1e-4})


def causal(b, h, i, j):
    return i >= j


def documents():
    return torch.randint(4, (BATCH, KEYS)).sort().values


def biased(slopes, table, ids):
    return (
        lambda s, b, h, i, j: (s / 3).tanh() * 3 + slopes[h] * (i - j) / 9 + table[h, i - j] * table[0, j],
        lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (i + h > j + 2),
    )


def with_biases(**sizes):
    return [*operands(**sizes), torch.randn(HEADS), torch.randn(HEADS, KEYS), documents()]


def test_functions_capture_tensors_and_give_them_gradients(form):
    compare(with_biases(key_heads=2), biased)


@pytest.mark.parametrize("backend", ["openxla", pytest.param("inductor", marks=slow)])
def test_it_is_the_same_under_torch_compile(backend, form):
    compare(with_biases(), biased, torch.compile(flex_attention, backend=backend, fullgraph=True))


CAPTURES = {
    "nothing": ((), None),
    "a scalar": ([()], lambda s, b, h, i, j, w: s * w),
    "indexed twice": (
        [(BATCH, KEYS)],
        lambda s, b, h, i, j, w: s + w[b][j] * s,
        lambda s, b, h, i, j, w: s + w[b, j] * s,
    ),
    "whole and indexed": ([(HEADS,)], lambda s, b, h, i, j, w: s * (w[h] + w.sum())),
    "computed and indexed": ([(HEADS,)], lambda s, b, h, i, j, w: s * w.exp()[h]),
    "rows": ([(QUERIES, 3), (KEYS, 3)], lambda s, b, h, i, j, u, v: s + (u[i] * v[j]).sum(-1)),
    "every score": ([(BATCH, HEADS, QUERIES, KEYS)], lambda s, b, h, i, j, w: s + w[b, h, i, j]),
    "detached": ([(HEADS,)], lambda s, b, h, i, j, w: s + (s * s).detach() / 4 + w[h] * s),
}


@slow
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", CAPTURES)
def test_a_score_function_may_use_its_tensors_in_any_way(name, is_compiled, form):
    shapes, score, *on_all_at_once = CAPTURES[name]

    def functions(*captured):
        chosen = on_all_at_once[0] if on_all_at_once and captured[0].is_cpu else score
        return chosen and (lambda s, b, h, i, j: chosen(s, b, h, i, j, *captured)), None

    attend = torch.compile(flex_attention, fullgraph=True) if is_compiled else flex_attention
    compare([*operands(), *(torch.randn(shape) / 2 for shape in shapes)], functions, attend)


@slow
@pytest.mark.parametrize(
    "sizes",
    [{"batch": 1}, {"key_heads": 1}, {"queries": 1}, {"keys": 1}, {"queries": 32, "keys": 16}],
    ids=str,
)
def test_shapes_may_differ_between_the_queries_and_the_keys(sizes, form):
    compare(operands(**sizes), lambda: (None, lambda b, h, i, j: i + 7 >= j), block=(8, 20))


@slow
def test_a_long_sequence_has_the_real_tiles():
    tensors = [torch.randn(1, 2, 1300, 8) for _ in range(3)]
    compare(tensors, lambda: (None, lambda b, h, i, j: (i >= j) & (i - j < 200)), block=128)


def test_it_agrees_with_pytorchs_own_on_the_cpu():
    def attend(query, key, value):
        blocks = create_block_mask(causal, None, None, QUERIES, KEYS, query.device)
        return flex_attention(
            query, key, value, lambda s, b, h, i, j: s + h * j / 9, blocks, 0.3, return_lse=True
        )

    tensors = operands()
    actual, expected = attend(*(x.to("xla") for x in tensors)), attend(*tensors)
    torch.testing.assert_close(to_cpu(actual), expected)
    assert actual[0].stride() == expected[0].stride()


def test_masks_are_made_on_the_device():
    ids = documents()

    def make(ids):
        def same(b, h, i, j):
            return ids[b, i] == ids[b, j]

        blocks = create_block_mask(fa.and_masks(same, causal), BATCH, None, QUERIES, KEYS, ids.device, 8)
        return (
            create_mask(same, BATCH, 1, QUERIES, KEYS, ids.device),
            blocks.as_tuple()[2:10],
            blocks.to_dense(),
        )

    torch.testing.assert_close(to_cpu(make(ids.to("xla"))), make(ids), atol=0, rtol=0)


def test_blocks_that_are_not_listed_are_hidden_and_full_ones_ignore_the_function(form):
    def on_device(*tensors):
        partial, full = (
            ([1, 1, 0, 1], [[0, 9], [1, 9], [9, 9], [0, 9]]),
            ([0, 1, 0, 2], [[0, 0]] * 3 + [[4, 2]]),
        )
        lists = (torch.tensor([[each]], dtype=torch.int32).to("xla") for each in (*partial, *full))
        blocks = BlockMask.from_kv_blocks(
            *(torch.nn.functional.pad(x, (0, 3 * (x.dim() - 3))) for x in lists), 10, causal, (QUERIES, KEYS)
        )
        return flex_attention(*tensors, block_mask=blocks, return_lse=True)

    def mask(b, h, i, j):
        kinds = torch.tensor([[1, 0, 0, 0, 0], [2, 1, 0, 0, 0], [0] * 5, [1, 0, 2, 0, 2]])[i // 10, j // 10]
        return (kinds == 2) | ((kinds == 1) & (i >= j))

    tensors = operands()
    expected = with_gradients(lambda *x: dense(*x, mask=mask)[:2], tensors, "cpu")
    torch.testing.assert_close(with_gradients(on_device, tensors, "xla"), expected)


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes_are_as_exact_as_the_dense_formula_in_them(dtype, form):
    def on_device(*tensors):
        blocks = create_block_mask(causal, 1, 1, QUERIES, KEYS, "xla")
        return flex_attention(*tensors, block_mask=blocks, return_lse=True)

    def on_cpu(tensors):
        return with_gradients(lambda *x: dense(*x, mask=causal)[:2], tensors, "cpu")

    tensors = [x.to(dtype) for x in operands()]
    actual = with_gradients(on_device, tensors, "xla")
    assert [x.dtype for x in actual] == [
        dtype,
        torch.promote_types(dtype, torch.float32),
        dtype,
        dtype,
        dtype,
    ]
    for ours, theirs, exact in zip(
        actual, on_cpu(tensors), on_cpu([x.double() for x in tensors]), strict=True
    ):
        assert (ours - exact).abs().mean() <= 1.5 * (theirs - exact).abs().mean() + 1e-14


@slow
def test_autocast_narrows_the_operands():
    tensors = [x.to("xla").requires_grad_() for x in operands()]
    with torch.autocast("xla", torch.bfloat16):
        result = flex_attention(*tensors)
    result.sum().backward()
    assert torch.equal(result, flex_attention(*(x.bfloat16() for x in tensors)))
    assert tensors[0].grad.dtype == torch.float32


@slow
@pytest.mark.compiled
def test_new_documents_and_biases_do_not_compile_again(form):
    attend = torch.compile(flex_attention)
    for _ in range(3):  # Dynamo keeps the first call's tensors alive, which makes them outputs.
        torch_xla.sync()
        before = compiles()
        compare(with_biases(), biased, attend)
    assert compiles() == before


@slow
@pytest.mark.parametrize("is_compiled", [False, True])
def test_captured_numbers_and_lengths_may_change(is_compiled):
    attend = torch.compile(flex_attention, fullgraph=True) if is_compiled else flex_attention
    for step in range(1, 4):

        def functions(factor=step / 4, shift=step):
            return (lambda s, b, h, i, j: s * factor), (lambda b, h, i, j: i + shift >= j)

        compare(operands(queries=20 + step, keys=30 + step), functions, attend)


@slow
@pytest.mark.parametrize("wrapper", ["checkpoint", "scan_layers", "assume_pure"])
def test_it_runs_inside_what_traces_or_recomputes(wrapper, form):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes = torch.nn.Parameter(torch.randn(HEADS))

        def forward(self, x):
            slopes = self.slopes

            def score(s, b, h, i, j):
                return s + slopes[h] * (i - j) / 9

            return dense(x, x, x, score)[0] if x.is_cpu else flex_attention(x, x, x, score)

    wrappers = {
        "checkpoint": lambda layers, x: torch.utils.checkpoint.checkpoint(layers, x, use_reentrant=False),
        "scan_layers": lambda layers, x: torch_xla.experimental.scan_layers.scan_layers(layers, x),
        "assume_pure": lambda layers, x: torch_xla.experimental.assume_pure.PureModule(layers)(x),
    }
    layers, x = torch.nn.Sequential(Layer(), Layer()), operands()[0].contiguous()
    expected = torch.autograd.grad(layers(x).sin().sum(), list(layers.parameters()))
    result = wrappers[wrapper](layers.to("xla"), x.to("xla"))
    actual = torch.autograd.grad(result.sin().sum(), list(layers.parameters()))
    torch.testing.assert_close(to_cpu(actual), expected, atol=1e-4, rtol=1e-4)


def test_bad_operands_are_refused_before_anything_is_recorded():
    query, key, value = (x.to("xla") for x in operands())
    three_heads = create_block_mask(causal, 1, 3, QUERIES, KEYS, "xla")
    for arguments, message in (
        ((query, key, value[:, :, :9]), "the key and value must have the same batch, heads and positions"),
        ((query.int(), key.int(), value.int()), "expected floats"),
        ((query, key[..., :3], value), "same embedding dimension"),
        ((query, key, value, None, three_heads), r"needs counts of the shape \[2 or 1, 4 or 1, 1\]"),
    ):
        before = torch_xla._XLAC.tape_position()
        with pytest.raises(ValueError, match=message):
            flex_attention(*arguments)
        assert torch_xla._XLAC.tape_position() == before


@slow
def test_the_cpu_keeps_pytorchs_own_form_once_the_device_is_in_use(device):
    tensors = operands()
    torch.ones(1, device=device)
    attend = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(attend(*tensors), dense(*tensors)[0])
    with pytest.raises(NotImplementedError, match="does not support backward on CPU"):
        flex_attention(*(x.requires_grad_() for x in tensors))
