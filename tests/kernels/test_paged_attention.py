"""The three kinds of attention over a paged cache, against each sequence's own on the CPU."""

import itertools

import paged_decoding
import pytest
import torch
from forms import FORMS, assert_near, collectives, for_tpu, in_form, tpu_kernels, tpu_program
from on_devices import on_devices, sharded
from support import compiles, executions, to_device

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla.experimental import custom_kernel as kernels


def attention(q, k, v, first, scale=1.0, window=None, cap=None):
    """Of one sequence, whose first query is at `first`. Each is [positions, heads, features]."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    scores = scores if cap is None else cap * (scores / cap).tanh()
    behind = first + torch.arange(len(q))[:, None] - torch.arange(len(k))
    hidden = (behind < 0) | (behind >= (window or len(q) + len(k)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num(), v)


def paged(sequences, page_size, room, unused):
    """Scatters them over pages, of which each may have `room`. Other slots hold `unused`."""
    counts = [-(-len(each) // page_size) for each in sequences]
    pages = torch.full(
        (sum(counts) + 2, page_size, *sequences[0].shape[1:]), unused, dtype=sequences[0].dtype
    )
    table = torch.full((len(sequences), room), -7, dtype=torch.int32)
    for row, own, keys in zip(table, torch.randperm(len(pages))[2:].split(counts), sequences, strict=True):
        row[: len(own)] = own
        positions = torch.arange(len(keys))
        pages[own[positions // page_size], positions % page_size] = keys
    return pages, table


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def separate(lengths, kv_heads=2, features=128, page_size=16, room=8, dtype=torch.float32, unused=9.0):
    """The sequences' keys and values, and the four operands that hold them."""
    # JAX's kernel rounds the cache to bfloat16.
    cached = [torch.randn(length, 2, kv_heads, features).bfloat16().to(dtype) for length in lengths]
    pages, table = paged(cached, page_size, room, unused)
    k_pages, v_pages = pages.permute(2, 3, 0, 1, 4).contiguous()
    return [each.unbind(1) for each in cached], (k_pages, v_pages, ints(lengths), table)


def decoded(q, cached, cap=None):
    return torch.cat(
        [attention(x[None], k, v, len(k) - 1, cap=cap) for x, (k, v) in zip(q, cached, strict=True)]
    )


def ragged(
    lengths, heads=4, kv_heads=2, features=128, room=8, dtype=torch.float32, unused=9.0, padding=(3, 2)
):
    """`lengths` has each sequence's queries and keys, and `padding` the tokens and sequences beyond those."""
    cached = [torch.randn(keys, 2 * kv_heads, features).to(dtype) for _, keys in lengths]
    pages, table = paged(cached, 16, room, unused)
    starts = [0, *itertools.accumulate(queries for queries, _ in lengths)]
    q = (torch.randn(starts[-1] + padding[0], heads, features) / 8).to(dtype)
    table = torch.cat([table, table.new_full((padding[1], room), 10**6)])
    kv_lens, cu_q_lens = (
        ints([keys for _, keys in lengths] + [5] * padding[1]),
        ints(starts + [1] * padding[1]),
    )

    def expected(
        sm_scale=1.0, sliding_window=None, soft_cap=None, k_scale=1, v_scale=1, stored=dtype, **tuning
    ):
        result = torch.zeros(q.shape)
        for start, end, kv in zip(starts, starts[1:], cached, strict=False):
            k, v = kv.to(stored).float()[:, 0::2] * k_scale, kv.to(stored).float()[:, 1::2] * v_scale
            result[start:end] = attention(
                q[start:end], k, v, len(k) - end + start, sm_scale, sliding_window, soft_cap
            )
        return result

    return [q, pages, kv_lens, table, cu_q_lens, ints([len(lengths)])], expected


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "heads, dtype, options",
    [(2, torch.float32, {}), (16, torch.bfloat16, {}), (6, torch.float32, {"attn_logits_soft_cap": 0.5})],
)
def test_a_query_attends_over_its_sequences_pages(form, heads, dtype, options):
    cached, cache = separate([3, 0, 128, 33], dtype=dtype)
    q = (torch.randn(4, heads, 128) / 8).to(dtype)
    with in_form(form):
        actual = kernels.paged_attention(*to_device((q, *cache)), 2, **options)
    assert actual.dtype == dtype
    assert_near(actual, decoded(q, cached, options.get("attn_logits_soft_cap")))


@pytest.mark.parametrize("device", ["xla", "cpu"])
def test_long_sequences_are_read_in_parts_and_unused_slots_do_not_count(device):
    cached, cache = separate([1, 1300, 512, 513], features=8, page_size=24, room=100, unused=torch.nan)
    q = torch.randn(4, 4, 8)
    assert_near(kernels.paged_attention(*(x.to(device) for x in (q, *cache)), 4), decoded(q, cached))


@pytest.mark.parametrize("room, use_kernel, cap", [(8, True, None), (128, False, 2.0)])
def test_several_queries_are_their_sequences_last_tokens(room, use_kernel, cap):
    cached, cache = separate([5, 2, 16 * room], features=24, room=room, unused=torch.nan)
    q, q_lengths = torch.randn(3, 5, 6, 24) / 4, [5, 1, 3]
    actual = kernels.multi_queries_paged_attention(
        *to_device((q, *cache, ints(q_lengths))), 4, 2, use_kernel, cap
    )
    expected = [
        attention(x, k, v, len(k) - n, cap=cap) for x, (k, v), n in zip(q, cached, q_lengths, strict=True)
    ]
    assert_near(actual, torch.stack(expected))


MIXED = [(1, 40), (19, 19), (1, 1), (7, 128)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "dtype, options",
    [
        (torch.float32, {"sm_scale": 0.7}),
        (torch.bfloat16, {"num_kv_pages_per_block": 2, "num_queries_per_block": 8}),
        (torch.float32, {"sliding_window": 5, "soft_cap": 0.5, "num_queries_per_block": 16}),
    ],
)
def test_prompts_and_single_tokens_mix_in_one_call(form, dtype, options):
    operands, expected = ragged(MIXED, dtype=dtype)
    with in_form(form):
        actual = kernels.ragged_paged_attention(*to_device(operands), **options)
    assert actual.dtype == dtype
    assert_near(actual, expected(**options))


@pytest.mark.parametrize("form", FORMS)
def test_a_cache_of_8_bits_is_scaled(form):
    operands, expected = ragged(MIXED)
    operands[1] = operands[1].to(torch.float8_e4m3fn)
    with in_form(form):
        actual = kernels.ragged_paged_attention(*to_device(operands), k_scale=0.5, v_scale=3)
    assert_near(actual, expected(k_scale=0.5, v_scale=3, stored=torch.float8_e4m3fn))


@pytest.mark.parametrize(
    "lengths, padding",
    [([(1, 9)] * 5, (0, 0)), ([(70, 1500)], (0, 9)), ([(2, 700), (0, 4), (33, 33), (1, 1100)], (40, 0))],
)
def test_any_mix_of_lengths_fits_the_plain_form(lengths, padding):
    operands, expected = ragged(lengths, 3, 3, 8, room=96, unused=torch.nan, padding=padding)
    assert_near(
        kernels.ragged_paged_attention(*to_device(operands), sliding_window=600), expected(sliding_window=600)
    )


@pytest.mark.compiled
def test_new_lengths_neither_compile_nor_split_the_step():
    counts = []
    for lengths in [(8, 1200), (8, 8)], [(1, 20), (15, 1180)]:
        operands, expected = ragged(lengths, features=8, room=80)
        met.clear_all()
        assert_near(kernels.ragged_paged_attention(*to_device(operands)), expected())
        counts.append((compiles(), executions()))
    assert counts == [(1, 1), (0, 1)]


def test_without_the_kernel_the_lengths_are_checked_and_the_padding_is_left_out():
    operands, expected = ragged(MIXED)
    assert_near(kernels.ragged_paged_attention(*to_device(operands), use_kernel=False), expected()[:-3])
    operands[2][1] = 4
    with pytest.raises(ValueError, match="sequence 1 has 19 queries and 4 keys"):
        kernels.ragged_paged_attention(*to_device(operands), use_kernel=False)


def test_the_result_needs_no_gradient_and_ignores_autocast():
    operands, expected = ragged(MIXED)
    q, *rest = to_device(operands)
    with torch.autocast("xla", torch.bfloat16):
        actual = kernels.ragged_paged_attention(q.requires_grad_(), *rest)
    assert (actual.requires_grad, actual.dtype) == (False, torch.float32)
    assert_near(actual, expected())


@pytest.mark.parametrize(
    ("operand", "value", "message"),
    [
        (2, 8 * 16 + 1, "more than the 128 slots"),
        (2, 0, "pass the end of q or of a sequence's keys"),
        (4, -1, "that fall"),
    ],
)
def test_lengths_that_do_not_fit_raise_at_the_read(operand, value, message):
    operands, _ = ragged(MIXED)
    operands[operand][1] = value
    with pytest.raises(ValueError, match=message):
        kernels.ragged_paged_attention(*to_device(operands)).cpu()


def test_a_page_that_is_in_use_must_exist():
    operands, _ = ragged(MIXED)
    operands[3][0, 1] = len(operands[1])
    with pytest.raises(IndexError):
        kernels.ragged_paged_attention(*to_device(operands)).cpu()


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_operators_compile_whole(dynamic):
    cached, cache = separate([3, 1100], features=8, room=80)
    q = torch.randn(2, 4, 8)
    operands, expected = ragged(MIXED, features=8, room=80)

    def all_three(q, cache, operands):
        return (
            torch.ops.xla.paged_attention(q, *cache, 2),
            torch.ops.xla.multi_queries_paged_attention(q[:, None], *cache, cache[2] * 0 + 1, 2, 1, True)[
                :, 0
            ],
            torch.ops.xla.ragged_paged_attention(*operands, sm_scale=0.5, use_kernel=True),
        )

    compiled = torch.compile(all_three, backend="openxla", fullgraph=True, dynamic=dynamic)
    assert_near(compiled(*to_device((q, cache, operands))), [decoded(q, cached)] * 2 + [expected(0.5)])
    assert not met.counter_value("DynamoUntracedOp")


@pytest.mark.parametrize("megacore_mode", [None, pytest.param("kv_head", marks=pytest.mark.slow)])
def test_a_tpu_gets_jaxs_kernel_for_single_queries(megacore_mode):
    _, cache = separate([3, 40], dtype=torch.bfloat16)
    operands = to_device((torch.randn(2, 16, 128).bfloat16(), *cache[:2], cache[2].long(), cache[3].long()))
    (kernel,) = tpu_kernels(tpu_program(lambda: kernels.paged_attention(*operands, 4, megacore_mode)))
    assert kernel == ["2xi32", "16xi32", "1xi32", "1xi32", "2x16x128xbf16", *["2x6x16x128xbf16"] * 2]


def test_a_tpu_gets_jaxs_ragged_kernel_and_it_is_traced_once():
    operands = to_device(ragged(MIXED, dtype=torch.bfloat16)[0])
    program = tpu_program(
        lambda: [kernels.ragged_paged_attention(*operands, sm_scale=0.25) for _ in range(3)]
    )
    (kernel,) = tpu_kernels(program)
    assert kernel == ["6xi32", "6x8xi32", "7xi32", "2xi32", "1xi32", "31x4x128xbf16", "16x16x4x128xbf16"]
    assert (met.counter_value("JaxTrace"), met.counter_value("PallasKernel")) == (1, 3)


@pytest.mark.parametrize(
    "sizes, reason",
    [({"features": 64}, "64 features"), ({"heads": 3, "kv_heads": 3}, "do not fill the TPU's tiles")],
)
def test_a_tpu_says_when_it_takes_the_plain_form(sizes, reason):
    operands, expected = ragged(MIXED, **sizes)
    with for_tpu(), pytest.warns(UserWarning, match=reason):
        actual = kernels.ragged_paged_attention(*to_device(operands))
    assert_near(actual, expected())
    assert met.counter_value("PlainKernelForm") == 1


def refusal(function, operands, changes, error, message):
    arguments = to_device(operands | changes)
    position = torch_xla._XLAC.tape_position()
    with pytest.raises(error, match=f"{function.__name__}: .*{message}"):
        function(**arguments)
    assert torch_xla._XLAC.tape_position() == position


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"q": torch.ones(2, 1, 4, 128)}, ValueError, r"q of the shape \[batch, heads, features\]"),
        ({"q": torch.ones(2, 3, 128)}, ValueError, "cache's heads, 2, must divide that of q's, 3"),
        ({"q": torch.ones(2, 4, 64)}, ValueError, r"features=64\], but got \[2, 6, 16, 128\]"),
        ({"lengths": torch.ones(2)}, TypeError, "lengths must be int32 or int64"),
        ({"page_indices": ints([[0] * 8])}, ValueError, r"page_indices of the shape \[batch=2"),
        ({"pages_per_compute_block": 3}, ValueError, "pages_per_compute_block, 3, must divide"),
        ({"pages_per_compute_block": 0}, ValueError, "pages_per_compute_block, 0, must divide"),
        ({"megacore_mode": "both"}, ValueError, "megacore_mode must be"),
        ({"attn_logits_soft_cap": 0.0}, ValueError, "soft cap must not be 0"),
    ],
)
def test_bad_arguments_for_single_queries_are_named_before_anything_is_recorded(changes, error, message):
    names = "q", "k_pages", "v_pages", "lengths", "page_indices", "pages_per_compute_block"
    operands = dict(zip(names, (torch.ones(2, 4, 128), *separate([3, 40])[1], 2), strict=True))
    refusal(kernels.paged_attention, operands, changes, error, message)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"kv_pages": torch.ones(4, 16, 3, 128)}, "a key and a value for each head"),
        ({"cu_q_lens": ints([0] * 6)}, r"cu_q_lens of the shape \[7\], but got \[6\]"),
        ({"num_seqs": ints(4)}, r"num_seqs of the shape \[1\]"),
        ({"sliding_window": 0}, "sliding_window must be positive"),
        ({"num_kv_pages_per_block": 9}, "more than a sequence's 8 pages"),
        ({"num_queries_per_block": -1}, "num_queries_per_block must be positive"),
    ],
)
def test_bad_ragged_arguments_are_named_before_anything_is_recorded(changes, message):
    names = "q", "kv_pages", "kv_lens", "page_indices", "cu_q_lens", "num_seqs"
    operands = dict(zip(names, ragged(MIXED)[0], strict=True))
    refusal(kernels.ragged_paged_attention, operands, changes, ValueError, message)


@pytest.mark.parametrize("form", FORMS)
@on_devices()
def test_a_cache_that_is_split_by_heads_stays_split(form):
    room = 80 if form == "plain" else 8
    cached, (k_pages, v_pages, *indices) = separate([3, 16 * room], kv_heads=4, room=room)
    q = torch.randn(2, 8, 128) / 8
    (tokens, kv_pages, *rest), expected = ragged(MIXED, heads=8, kv_heads=4, room=room)
    first = sharded(q, "x", "y", None), *(sharded(x, "y", None, None, None) for x in (k_pages, v_pages))
    second = sharded(tokens, None, "y", None), sharded(kv_pages, None, None, "y", None)
    indices, rest = to_device((indices, rest))

    def both():
        return kernels.paged_attention(*first, *indices, 2), kernels.ragged_paged_attention(*second, *rest)

    with in_form(form):
        # After a loop, the devices that hold copies of a result agree on it.
        assert collectives(both) <= {"all-reduce"}
        assert_near(both(), (decoded(q, cached), expected()))


def test_the_example_decodes_as_without_a_cache_and_compiles_once(capsys):
    paged_decoding.main()
    output = capsys.readouterr().out
    assert "plain decoding on the CPU: 8 of 8" in output and compiles() <= 1
    assert met.executed_fallback_ops() == []
