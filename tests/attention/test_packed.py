"""`varlen_attn` and attention over jagged tensors give what the CPU gives for each sequence alone."""

import inspect
import itertools
import math

import pytest
import torch
from support import compiles, to_cpu
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention

import torch_xla
import torch_xla.debug.metrics as met

slow = pytest.mark.slow
HEADS = 4


@pytest.fixture(autouse=True)
def no_fallback():
    yield
    assert met.executed_fallback_ops() == []


def needs(argument):
    is_absent = argument not in inspect.signature(varlen.varlen_attn).parameters
    return pytest.mark.skipif(is_absent, reason=f"this PyTorch's varlen_attn has no {argument}")


def offsets(lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype).to("xla")


def packed(queries, keys, key_heads=HEADS):
    return torch.randn(sum(queries), HEADS, 8), *(torch.randn(sum(keys), key_heads, 8) for _ in range(2))


def with_gradients(function, tensors, device):
    leaves = [x.detach().to(device).requires_grad_() for x in tensors]
    result = function(*leaves)
    return to_cpu([result, *torch.autograd.grad(result.sin().sum(), leaves)])


def one_by_one(queries, keys, window=(-1, -1), **options):
    """The last query of a sequence faces its last key."""

    def attend(query, key, value):
        results = []
        for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
            ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
            left, right = (math.inf if x < 0 else x for x in window)
            mask = None if options.get("is_causal") else (-left <= ahead) & (ahead <= right)
            by_head = (x.transpose(0, 1) for x in (q, k, v))
            results.append(scaled_dot_product_attention(*by_head, mask, enable_gqa=True, **options))
        return torch.cat(results, 1).transpose(0, 1)

    return attend


def compare_varlen(queries, keys, attend=varlen.varlen_attn, key_heads=HEADS, window=(-1, -1), **options):
    def on_device(*tensors):
        gqa = {"enable_gqa": True} if key_heads != HEADS else {}
        places = offsets(queries), offsets(keys), max(queries), max(keys)
        return attend(*tensors, *places, window_size=window, **gqa, **options)

    tensors = packed(queries, keys, key_heads)
    expected = with_gradients(one_by_one(queries, keys, window, **options), tensors, "cpu")
    torch.testing.assert_close(with_gradients(on_device, tensors, "xla"), expected)


@pytest.mark.compiled
@pytest.mark.parametrize("window", [(-1, 0), (2, 1), pytest.param((-1, -1), marks=slow)])
def test_varlen_attention_takes_new_lengths_without_compiling(window):
    compare_varlen([3, 0, 9, 5], [3, 2, 12, 2], window=window, scale=0.5)
    torch_xla.sync()
    before = compiles()
    compare_varlen([6, 4, 7, 0], [0, 9, 7, 3], window=window, scale=0.5)
    assert compiles() == before


@slow
@needs("enable_gqa")
def test_long_sequences_with_shared_keys():
    compare_varlen([700, 1, 600], [700, 200, 600], key_heads=2, window=(300, 0))


@slow
@pytest.mark.parametrize("backend", ["openxla", "inductor"])
def test_varlen_attention_can_be_compiled(backend):
    torch._dynamo.reset()
    attend = torch.compile(varlen.varlen_attn, backend=backend, fullgraph=True)
    compare_varlen([3, 9], [4, 9], attend, window=(-1, 0))


def test_the_logsumexp_is_by_head_and_padding_gives_zeros():
    query, key, value = packed([7], [7])
    result, logsumexp = varlen.varlen_attn(
        *(x.to("xla") for x in (query, key, value)),
        *[offsets([5])] * 2,
        5,
        5,
        return_aux=varlen.AuxRequest(lse=True),
    )
    expected = (torch.einsum("qhf,khf->hqk", query[:5], key[:5]) / 8**0.5).logsumexp(2)
    torch.testing.assert_close(logsumexp[:, :5].cpu(), expected)
    assert not result[5:].any()


@needs("block_table")
@pytest.mark.parametrize("is_paged", [True, pytest.param(False, marks=slow)])
def test_a_cache_is_read_only_as_far_as_it_is_used(is_paged):
    queries, keys = [1, 2], [3, 7]
    query, key, value = packed(queries, keys)
    caches = torch.full((2, 16, HEADS, 8), math.nan)
    caches[:, [0, 1, 2, *range(8, 15)]] = torch.stack([key, value])
    places = {"cu_seq_k": offsets([8, 8]), "seqused_k": torch.tensor(keys, dtype=torch.int32).to("xla")}
    if is_paged:
        caches = caches.unflatten(1, (4, 4))[:, [3, 0, 1, 2]]
        places |= {
            "cu_seq_k": None,
            "block_table": torch.tensor([[1, 99], [3, 0]], dtype=torch.int32).to("xla"),
        }
    out = torch.empty_like(query, device="xla")
    varlen.varlen_attn_out(
        out,
        query.to("xla"),
        *caches.to("xla"),
        offsets(queries),
        max_q=2,
        max_k=7,
        window_size=(-1, 0),
        **places,
    )
    torch.testing.assert_close(out.cpu(), one_by_one(queries, keys, (-1, 0))(query, key, value))


@slow
def test_the_operator_takes_batches_and_drops_the_same_weights_in_both_passes():
    def attend(*tensors, dropout=0.0):
        return torch.ops.aten._flash_attention_forward(*tensors, None, None, 3, 5, dropout, True, False)[0]

    def expected(*tensors):
        return one_by_one([3, 3], [5, 5], (-1, 0))(*(x.flatten(0, 1) for x in tensors)).unflatten(0, (2, 3))

    tensors = [x.unflatten(0, (2, -1)) for x in packed([3, 3], [5, 5])]
    torch.testing.assert_close(
        with_gradients(attend, tensors, "xla"), with_gradients(expected, tensors, "cpu")
    )
    query, key, value = (x.to("xla").requires_grad_() for x in tensors)
    dropped = attend(query, key, value, dropout=0.5)
    # The result is linear in the value.
    torch.testing.assert_close((torch.autograd.grad(dropped.sum(), value)[0] * value).sum(), dropped.sum())
    assert not torch.allclose(dropped, attend(query, key, value))


@pytest.mark.parametrize("lengths", [[2, 4], [6, -1]])
def test_offsets_that_leave_the_tensor_raise_at_the_read(lengths):
    query, key, value = (x.to("xla") for x in packed([5], [5]))
    with pytest.raises(ValueError, match="offsets that fall, or sequences that overlap or pass the end"):
        varlen.varlen_attn(query, key, value, offsets([2, 3]), offsets(lengths), 5, 5).cpu()


def test_bad_packed_operands_are_refused_before_anything_is_recorded():
    query, key, value = (x.to("xla") for x in packed([5], [5]))
    one, two, floats = offsets([5]), offsets([2, 3]), offsets([5], torch.float32)
    for arguments, message in (
        ((query, key, value[:4], one, one), r"but got \[5, 4, 8\], \[5, 4, 8\] and \[4, 4, 8\]"),
        ((query, key, value, one, two), r"cu_seq_k must be integers of the shape \[2\]"),
        ((query, key, value, floats, one), "cu_seq_q must be integers"),
        ((query, key, value, one.cpu(), one), "must be on xla:0"),
    ):
        before = torch_xla._XLAC.tape_position()
        with pytest.raises(ValueError, match=message):
            varlen.varlen_attn(*arguments, 5, 5)
        assert torch_xla._XLAC.tape_position() == before


def jagged(values, lengths):
    return torch.nested.nested_tensor_from_jagged(values, offsets(lengths, torch.int64)).transpose(1, 2)


def compare_jagged(queries, keys, attend=scaled_dot_product_attention, key_heads=HEADS, **options):
    def on_device(query, key, value):
        query = jagged(query, queries)
        result = attend(
            query, jagged(key, keys), jagged(value, keys), enable_gqa=key_heads != HEADS, **options
        )
        assert result.shape == query.shape
        return result.transpose(1, 2).values()

    tensors = packed(queries, keys, key_heads)
    expected = with_gradients(one_by_one(queries, keys, **options), tensors, "cpu")
    torch.testing.assert_close(with_gradients(on_device, tensors, "xla"), expected)


@pytest.mark.compiled
@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_attention_takes_new_lengths_without_compiling(is_causal):
    compare_jagged([3, 9, 5], [3, 12, 2], key_heads=2, is_causal=is_causal)
    torch_xla.sync()
    before = compiles()
    compare_jagged([10, 0, 7], [4, 5, 8], key_heads=2, is_causal=is_causal)
    assert compiles() == before


@slow
@pytest.mark.parametrize("backend", ["openxla", "inductor"])
def test_jagged_attention_can_be_compiled(backend):
    torch._dynamo.reset()
    attend = torch.compile(lambda *x, **options: scaled_dot_product_attention(*x, **options), backend=backend)
    compare_jagged([3, 9], [4, 9], attend, is_causal=True)
    compare_jagged([700, 600, 5], [700, 600, 5], attend, is_causal=True)


def test_a_layer_trains_on_a_list_of_sequences():
    sequences, layer = [torch.randn(n, 6) for n in (2, 5, 3)], torch.nn.Linear(6, 3 * HEADS * 2)

    def attend(x):
        parts = (each.unflatten(-1, (HEADS, 2)).transpose(1, 2) for each in layer(x).chunk(3, -1))
        return scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(-2)

    expected = torch.cat([attend(x[None])[0] for x in sequences])
    expected = expected, *torch.autograd.grad(expected.sin().sum(), layer.weight)
    layer.to("xla")
    result = attend(torch.nested.nested_tensor(sequences, layout=torch.jagged, device="xla")).values()
    torch.testing.assert_close(
        to_cpu((result, *torch.autograd.grad(result.sin().sum(), layer.weight))), expected
    )


@slow
def test_jagged_tensors_may_have_gaps_and_no_heads():
    lengths = [2, 4]
    parts = [[torch.randn(n, 8) for n in lengths] for _ in range(3)]

    def with_gaps(sequences, starts):
        padded = torch.full((2, 7, 8), math.nan)
        for row, start, x in zip(padded, starts, sequences, strict=True):
            row[start : start + len(x)] = x
        places = (torch.tensor(each).to("xla") for each in (starts, lengths))
        return torch.nested.narrow(padded.to("xla"), 1, *places, layout=torch.jagged)

    result = scaled_dot_product_attention(*map(with_gaps, parts, ([1, 0], [3, 3], [0, 2])))
    rows = result.values().cpu()
    torch.testing.assert_close([rows[1:3], rows[7:11]], list(map(scaled_dot_product_attention, *parts)))


def test_jagged_tensors_that_do_not_fit_are_refused():
    query, key, value = (x.to("xla") for x in packed([5], [5], 2))
    with pytest.raises(ValueError, match="the same heads unless enable_gqa"):
        scaled_dot_product_attention(*(jagged(x, [2, 3]) for x in (query, key, value)))
    with pytest.raises(ValueError, match="a value for each key"):
        scaled_dot_product_attention(jagged(key, [2, 3]), jagged(key, [2, 3]), jagged(value[:4], [2, 2]))


@pytest.mark.parametrize(
    "lengths", [([2, 4], [2, 3], [2, 3]), ([2, 3], [6, -1], [6, -1]), ([2, 3], [2, 3], [3, 2])]
)
def test_bad_jagged_offsets_raise_at_the_read(lengths):
    tensors = (jagged(x.to("xla"), each) for x, each in zip(packed([5], [5]), lengths, strict=True))
    with pytest.raises(ValueError, match="jagged tensors whose offsets fall"):
        scaled_dot_product_attention(*tensors).values().cpu()
