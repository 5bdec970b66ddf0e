"""The kernels for a few rows give what the CPU gives, for every kind of weights and at awkward sizes."""

import math
import re

import plugin_under_test
import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, run_python, to_cpu, to_device

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from torch_xla.experimental.xla_quantized_matmul import quantized_matmul

pytestmark = pytest.mark.skipif(plugin_under_test.DEVICE != "CPU", reason="only the CPU plugin has kernels")
floats = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)

ROWS = (1, 2, 3, 8)


def on_device(function, cases):
    """The results for all the cases, from one program, and the operand types of each kernel that it calls."""
    given = to_device(cases)
    torch_xla.sync()
    results = [function(*case) for case in given]
    calls = re.findall(r'"lazuli_(\w+)".*? : \((.*?)\) ->', xm.get_stablehlo())
    results = to_cpu(results)
    assert met.executed_fallback_ops() == []
    return results, calls


def check(kernel, function, cases, reads=""):
    """Against float64, by the size of the result. Each case must call the kernel, with `reads` among its types."""
    results, calls = on_device(function, cases)
    assert sum(name == kernel and reads in types for name, types in calls) == len(cases)
    for result, case in zip(results, cases, strict=True):
        exact = function(*(x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in case))
        # One rounding of the result, and as much again for what an operator does with it.
        share = 2**-7 if result.dtype == torch.bfloat16 else 1e-5
        assert result.dtype == case[0].dtype
        torch.testing.assert_close(result.double(), exact, rtol=0, atol=share * exact.abs().max().item())


def integers(*shape, bound=128):
    return torch.randint(-bound, bound, shape, dtype=torch.int8)


@floats
def test_weights_in_either_layout(dtype):
    sizes = [(130, 67), (33, 1001), (1090, 333), (4300, 70), (96, 6300)]
    cases = [
        (torch.randn(rows, depth, dtype=dtype), weights, torch.randn(columns, dtype=dtype))
        for depth, columns in sizes
        for weights in (torch.randn(depth, columns, dtype=dtype), torch.randn(columns, depth, dtype=dtype).T)
        for rows in (*ROWS, 13)
    ]
    check("few_rows_matmul", lambda x, y, bias: torch.addmm(bias, x, y), cases)


def test_a_large_matrix_is_shared_among_many_tasks():
    weights = torch.randn(2100, 4100)
    check("few_rows_matmul", torch.mm, [(torch.randn(3, len(y)), y) for y in (weights, weights.T)])


def test_widened_weights_are_read_narrow_and_rounded_ones_are_rounded():
    x, weights = torch.randn(2, 70), torch.randn(90, 70)
    check("few_rows_matmul", lambda x, y: x @ y.to(x.dtype).T, [(x, weights.bfloat16())], "90x70xbf16")
    check("few_rows_matmul", lambda x, y: x @ y.bfloat16().to(x.dtype).T, [(x, weights)], "90x70xbf16")


def test_a_layer_does_not_repeat_its_weights_for_a_slice():
    cases = [(torch.randn(batch, 5, 70), torch.randn(90, 70)) for batch in (1, 3)]
    check("few_rows_matmul", lambda x, y: F.linear(x[:, -1:], y), cases, "<90x70xf32")


@floats
def test_nan_and_infinity_reach_only_their_own_sums(dtype):
    x, y = torch.randn(3, 70, dtype=dtype), torch.randn(70, 90, dtype=dtype)
    x[1, 0], y[0, 9], y[69, 89], y[0, 5] = math.inf, math.nan, -math.inf, 0
    for result in on_device(torch.mm, [(x, y), (x, y.T.contiguous().T)])[0]:
        torch.testing.assert_close(result, (x.double() @ y.double()).to(dtype), equal_nan=True)


@floats
def test_int8_weights_with_a_scale_for_each_channel(dtype):
    cases = [
        (torch.randn(rows, depth, dtype=dtype), integers(columns, depth), torch.rand(columns, dtype=dtype))
        for depth, columns in [(131, 67), (1700, 100)]
        for rows in (*ROWS, 37)
    ]
    check("few_rows_matmul", quantized_matmul, cases, "xi8")


@floats
@pytest.mark.parametrize("has_zeros", [False, True])
def test_int8_weights_with_scales_for_blocks_of_rows(dtype, has_zeros):
    cases = [
        (torch.randn(rows, blocks * size, dtype=dtype), integers(blocks, size, columns), scales, zeros, size)
        for blocks, size, columns in [(5, 16, 67), (7, 96, 333), (1, 256, 900)]
        for scales in [torch.rand(blocks, columns, dtype=dtype)]
        for zeros in [torch.randn_like(scales) * 30 if has_zeros else None]
        for rows in (1, 3, 8, 18)
    ]
    check("few_rows_matmul", quantized_matmul, cases, "xi8")


def with_zero_points(x, weights, scales, zeros):
    groups = weights.view(*scales.shape, -1).to(x.dtype)
    shifted = groups if zeros is None else groups - zeros[..., None].to(x.dtype)
    return F.linear(x, (shifted * scales[..., None]).flatten(1))


@floats
def test_a_layers_int8_weights_with_scales_and_zero_points_for_groups(dtype):
    cases = [
        (
            torch.randn(rows, groups * size, dtype=dtype),
            integers(columns, groups * size, bound=8),
            scales,
            zeros,
        )
        for groups, size, columns in [(5, 16, 67), (45, 96, 50), (1, 1600, 33)]
        for scales in [torch.rand(columns, groups, dtype=dtype)]
        for zeros in (None, integers(columns, groups, bound=8))
        for rows in (1, 10)
    ]
    check("few_rows_matmul", with_zero_points, cases, "xi8")


def test_other_arithmetic_on_integer_weights_is_not_taken_for_dequantization():
    def products(x, weights, scales):
        wide, groups = weights.float(), weights.view(64, 4, 16).float()
        others = [
            wide * scales[:, 0],
            wide * scales[:, :1] + scales[:, 1:2],
            (wide - scales[:, :1]) * scales[:, 1:2] - scales[:, 2:3],
            ((groups - scales[:, :1, None]) * scales[..., None]).flatten(1),
            (groups * scales[:1, :, None]).flatten(1),
            (groups * scales[..., None]).mT.flatten(1),
            (wide * scales[:, :1]).bfloat16().float(),
            torch.where(wide == wide, wide, 0) * scales[:, :1],
        ]
        return [x @ y for each in others for y in (each, each.T)]

    case = torch.randn(2, 64), integers(64, 64), torch.rand(64, 4)
    for result, expected in zip(on_device(products, [case])[0][0], products(*case), strict=True):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


def test_products_of_int8_are_exact():
    cases = [(integers(rows, 2500), integers(70, 2500).T) for rows in (1, 20)]
    cases += [
        (integers(3, 1100), integers(1100, 333)),
        (integers(2, 4001).fill_(127), integers(4001, 40).fill_(-127)),
    ]
    results, calls = on_device(torch._int_mm, cases)
    assert len(calls) == len(cases)
    assert all(torch.equal(result, x.int() @ y.int()) for result, (x, y) in zip(results, cases, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_int4_weights_as_pytorch_packs_them(dtype):
    cases, exact = [], []
    sizes = [(rows, 192, 64, 128) for rows in (*ROWS, 21, 130)] + [
        (2, 96, 32, 112),
        (1, 512, 256, 16),
        (8, 768, 128, 704),
    ]
    for rows, depth, group, columns in sizes:
        x, numbers = (
            torch.randn(rows, depth, dtype=dtype),
            torch.randint(16, (columns, depth), dtype=torch.int32),
        )
        pairs = torch.randn(depth // group, columns, 2, dtype=dtype)
        cases.append((x, torch._convert_weight_to_int4pack_for_cpu(numbers, 1), group, pairs))
        scales, zeros = pairs.double().repeat_interleave(group, 0).unbind(2)
        exact.append(x.double() @ ((numbers.T - 8) * scales + zeros))
    results, calls = on_device(torch._weight_int4pack_mm_for_cpu, cases)
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    assert sum("xui8" in types for _, types in calls) == (7 if has_vectors and dtype != torch.float16 else 0)
    for result, expected in zip(results, exact, strict=True):
        share = 1e-5 if dtype == torch.float32 else 2**-7
        torch.testing.assert_close(
            result.double(), expected, rtol=0, atol=share * expected.abs().max().item()
        )


@pytest.mark.parametrize(
    ("packed", "group", "pairs", "message"),
    [
        ((16, 31), 32, (2, 16, 2), "uint8 weights"),
        ((8, 32), 32, (2, 8, 2), "uint8 weights"),
        ((16, 32), 0, (2, 16, 2), "group size"),
        ((16, 32), 128, (1, 16, 2), "group size"),
        ((16, 32), 32, (1, 16, 2), "scales and zeros"),
    ],
)
def test_int4_operands_that_do_not_fit_are_refused(packed, group, pairs, message):
    operands = to_device((torch.ones(1, 64), torch.ones(packed, dtype=torch.uint8), group, torch.ones(pairs)))
    with pytest.raises(RuntimeError, match=message):
        torch._weight_int4pack_mm_for_cpu(*operands)


def attend(query, key, value, mask=None, is_causal=False):
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, enable_gqa=True)


@floats
def test_attention_of_a_few_queries(dtype):
    cases = []
    for batch, heads, shared, queries, keys, features in [
        (1, 4, 4, 1, 77, 64),
        (3, 6, 2, 1, 130, 24),
        (2, 5, 1, 3, 301, 72),
    ]:
        query = torch.randn(batch, heads, queries, features, dtype=dtype)
        key, value = torch.randn(2, batch, shared, keys, features, dtype=dtype).unbind()
        first, end = torch.randint(9, (2, batch, 1, queries, 1))
        window = (first <= torch.arange(keys)) & (torch.arange(keys) < keys - 3 * end - 1)
        bias = torch.randn(1, heads, 1, keys, dtype=dtype).masked_fill(torch.rand(keys) < 0.3, -math.inf)
        by_position = key.transpose(1, 2).contiguous().transpose(1, 2)
        cases += [(query, key, value, mask) for mask in (None, window, bias)]
        cases += [(query, by_position, value, window), (query, key, by_position, None, True)]
    check("few_queries_attention", attend, cases)


def test_shared_keys_are_not_repeated():
    def repeating(query, key):
        key = key[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)
        return attend(query, key, key)

    case = torch.randn(2, 6, 1, 32), torch.randn(2, 2, 50, 32)
    check("few_queries_attention", repeating, [case], "2x2x50x32xf32")


def test_attention_with_no_visible_key_or_with_nan_and_its_gradients():
    def with_gradients(query, key, mask):
        query, key = query.detach().requires_grad_(), key.detach().requires_grad_()
        result = attend(query, key, key * 2, mask)
        return result.detach(), torch.autograd.grad(result[:2].square().sum(), (query, key))[0][:2]

    query, key, mask = torch.randn(3, 2, 1, 32), torch.randn(3, 2, 50, 32), torch.rand(3, 1, 1, 50) < 0.7
    mask[0], mask[2], key[2, 0, 7] = False, True, math.nan
    assert_same_as_cpu(with_gradients, query, key, mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_slices_are_written_into_a_cache_and_its_copy_stays(dtype):
    def write(cache, positions, new):
        first, second = cache.clone(), cache.clone()
        first.index_copy_(2, positions, new)
        second[:, :, positions - 20] = new[:1]
        return cache, first, second

    cache, new = (torch.randint(99, (2, 3, length, 17)).to(dtype) for length in (20, 2))
    case = torch.cat([cache, cache]), torch.tensor([19, 4]), torch.cat([new, new])
    results, calls = on_device(write, [case])
    assert [name for name, _ in calls] == ["replace_slices"] * 2
    torch.testing.assert_close(results[0], write(*case), rtol=0, atol=0)


@pytest.mark.parametrize("position", [-1, 64, 2**40])
def test_a_slice_beyond_the_cache_is_an_error_and_writes_nothing(position):
    cache = torch.zeros(2, 64, 32).to("xla")
    cache.index_copy_(1, torch.tensor([position]).to("xla"), torch.ones(2, 1, 32).to("xla"))
    with pytest.raises(IndexError, match="out of"):
        cache.cpu()
    assert not cache.cpu().any()


@floats
def test_argmax_finds_the_first_of_equals_and_of_nans(dtype):
    x = torch.randn(7, 2999, dtype=dtype)
    x[0, [700, 2100]], x[1, -1], x[2, [5, 1500, 2998]] = (
        9,
        9,
        torch.tensor([math.inf, -math.nan, math.nan], dtype=dtype),
    )
    x[3], x[4], x[5] = -math.inf, -0.0, -x[5].abs()
    x[4, 9] = 0
    results, calls = on_device(lambda x: (x.argmax(-1), x[None].argmax(2, keepdim=True)), [(x,)])
    assert [name for name, _ in calls] == ["argmax"] * 2
    torch.testing.assert_close(results[0], (x.argmax(-1), x[None].argmax(2, keepdim=True)))


@floats
def test_the_norm_of_a_residual_stream(dtype):
    def mean_squares(x, weights):
        for _ in range(3):
            x = x + x @ weights
        return x, x.float().square().mean(-1)

    results, calls = on_device(
        mean_squares, [(torch.randn(3, 601, dtype=dtype), torch.randn(601, 601, dtype=dtype))]
    )
    assert calls[-1][0] == "sums_of_squares"
    torch.testing.assert_close(results[0][1], results[0][0].double().square().mean(-1).float())


@pytest.mark.parametrize("capability", ["avx2", pytest.param("default", marks=pytest.mark.slow)])
def test_with_narrower_instructions(capability):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX512", "AVX2" if capability == "default" else ""):
        pytest.skip("the processor has no wider ones")
    arguments = [__file__, "-q", "-p", "no:cacheprovider", "-k", "not narrower"]
    run_python(f"import pytest; raise SystemExit(pytest.main({arguments}))", ATEN_CPU_CAPABILITY=capability)
