"""`gmm`, `tgmm` and the product with 8-bit weights, against loops on the CPU."""

import itertools

import pytest
import torch
from forms import FORMS, assert_near, collectives, in_form, tpu_kernels, tpu_program, with_gradients
from on_devices import on_devices, sharded, spec_of
from support import executions, to_device

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla.experimental import custom_kernel as kernels

SIZES = torch.tensor([30, 0, 101, 7, 0, 50], dtype=torch.int32)


def rows_of(sizes, offset, groups):
    ends = [0, *itertools.accumulate(sizes.tolist())]
    return [slice(ends[group], ends[group + 1]) for group in range(offset, offset + groups)]


def gmm(lhs, rhs, sizes, offset=0, transposed=False):
    rhs = rhs.mT if transposed else rhs
    result = torch.zeros(len(lhs), rhs.shape[2])
    for rows, matrix in zip(rows_of(sizes, offset, len(rhs)), rhs, strict=True):
        result[rows] = lhs[rows].float() @ matrix.float()
    return result


def tgmm(lhs, rhs, sizes, offset=0, groups=None):
    return torch.stack([lhs[:, rows] @ rhs[rows] for rows in rows_of(sizes, offset, groups or len(sizes))])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "m, k, n, groups, offset, transposed, tiling",
    [
        (188, 33, 20, 6, None, False, None),
        (200, 200, 136, 3, 2, True, (64, 128, 128)),
        (188, 8, 8, 2, None, False, None),
    ],
)
def test_each_group_of_rows_meets_its_own_matrix(form, m, k, n, groups, offset, transposed, tiling):
    lhs, rhs = torch.randn(m, k), torch.randn(groups, *((n, k) if transposed else (k, n)))
    options = tiling, None if offset is None else torch.tensor(offset).to("xla"), transposed
    with in_form(form):
        actual = with_gradients(kernels.gmm, *to_device((lhs, rhs, SIZES)), *options)
    assert executions() == 0
    assert_near(actual, with_gradients(gmm, lhs, rhs, SIZES, offset or 0, transposed))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("offset, groups", [(None, None), (1, 4)])
def test_each_group_gives_a_matrix(form, offset, groups):
    lhs, rhs = torch.randn(130, 190), torch.randn(190, 24)
    options = (32, 128, 128), None if offset is None else torch.tensor(offset).to("xla"), groups
    with in_form(form):
        actual = with_gradients(kernels.tgmm, *to_device((lhs, rhs, SIZES)), *options)
    assert_near(actual, with_gradients(tgmm, lhs, rhs, SIZES, offset or 0, groups))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rhs_dtype", [torch.bfloat16, torch.float32])
def test_the_result_has_the_dtype_of_the_rows(form, rhs_dtype):
    lhs, rhs = torch.randn(188, 64).bfloat16(), torch.randn(6, 64, 16).to(rhs_dtype)
    with in_form(form):
        actual = kernels.gmm(lhs.to("xla"), rhs.to("xla"), SIZES.long())
    assert actual.dtype == torch.bfloat16
    assert_near(actual, gmm(lhs, rhs, SIZES))


def test_the_spellings_of_torch_xla_give_the_gradients():
    lhs, rhs = torch.randn(188, 16), torch.randn(6, 16, 24)
    operands = to_device((lhs, rhs, SIZES))
    expected = with_gradients(gmm, lhs, rhs, SIZES)
    assert_near(with_gradients(kernels.GMM.apply, *operands), expected)
    grad = torch.randn(188, 24)
    expected = torch.autograd.grad(gmm(lhs, rhs, SIZES), (lhs, rhs), grad)
    assert_near(kernels.gmm_backward(grad.to("xla"), *operands), expected)


@pytest.mark.parametrize("sizes", [[3, 8], [-1, 4]])
def test_sizes_that_do_not_fit_the_rows_raise_at_the_read(sizes):
    with pytest.raises(ValueError, match="nor add up to more than the 10 rows"):
        kernels.gmm(*to_device([torch.ones(10, 8), torch.ones(2, 8, 4), torch.tensor(sizes)])).cpu()


def test_no_rows_give_no_result_and_zero_gradients():
    result, _, grad = with_gradients(
        kernels.gmm, *to_device((torch.ones(0, 4), torch.ones(6, 4, 5), SIZES * 0))
    )
    assert result.shape == (0, 5) and grad.cpu().equal(torch.zeros(6, 4, 5))


def test_a_histogram_counts_each_integer_in_its_range():
    counts = kernels._histogram(torch.tensor([1, 4, 4, 1, 2, 9], dtype=torch.int32).to("xla"), 0, 4)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [0, 2, 1, 0, 2])


@pytest.mark.parametrize("length, expected", [(4, [6, 6, 8, 8]), (7, [6, 6, 8, 8, 8, 9, 9])])
def test_repeats_are_cut_or_filled_to_a_length(length, expected):
    values, repeats = to_device((torch.tensor([5, 6, 7, 8, 9]), torch.tensor([0, 2, 0, 3, 0])))
    assert kernels.repeat_with_fixed_output_size(values, repeats, length).tolist() == expected
    assert met.executed_fallback_ops() == []


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_layer_of_experts_compiles_whole_with_its_gradients(dynamic):
    def layer(x, up, down, experts, multiply):
        sizes = kernels._histogram(experts, 0, len(up) - 1)
        return multiply(multiply(x, up.mT, sizes).tanh(), down, sizes)

    operands = torch.randn(50, 12), torch.randn(4, 20, 12) / 4, torch.randn(4, 20, 12)
    operands += (torch.randint(4, (50,)).sort().values.int(),)
    compiled = torch.compile(layer, backend="openxla", fullgraph=True, dynamic=dynamic)
    actual = with_gradients(compiled, *to_device(operands), torch.ops.xla.gmm)
    assert_near(actual, with_gradients(layer, *operands, gmm))
    assert not met.counter_value("DynamoUntracedOp")


@pytest.mark.parametrize("m, k, n", [(2048, 512, 4096), pytest.param(188, 200, 40, marks=pytest.mark.slow)])
def test_a_tpu_gets_three_kernels_for_a_product_and_its_gradients(m, k, n):
    operands = torch.ones(m, k, device="xla").bfloat16(), torch.ones(6, k, n, device="xla").bfloat16()
    found = tpu_kernels(tpu_program(lambda: with_gradients(kernels.gmm, *operands, SIZES.to("xla"))))
    rows = -(-m // 128) * 128
    forward, of_lhs = [f"{rows}x{k}xbf16", f"6x{k}x{n}xbf16"], [f"{rows}x{n}xbf16", f"6x{k}x{n}xbf16"]
    assert [kernel[-2:] for kernel in found][:2] == [forward, of_lhs] and len(found) == 3


@pytest.mark.parametrize(
    "changes, error, message",
    [
        (
            {"lhs": torch.ones(188, 15)},
            ValueError,
            r"rhs of the shape \[groups, k=15, n\], but got \[6, 16, 24\]",
        ),
        ({"transpose_rhs": True}, ValueError, r"\[groups, n, k=16\]"),
        ({"group_sizes": SIZES[:5]}, ValueError, "6 groups, but group_sizes has 5"),
        ({"group_sizes": SIZES.float()}, TypeError, "group_sizes must be int32 or int64"),
        ({"lhs": torch.ones(188, 16).double()}, TypeError, "lhs must be a float of 16 or 32 bits"),
        ({"group_offset": SIZES}, ValueError, "group_offset of the shape"),
        ({"tiling": (128, 128)}, ValueError, "a size for each of m, k and n"),
        ({"tiling": (100, 128, 128)}, ValueError, "of m must be a positive multiple of 8, but is 100"),
        ({"tiling": (128, 0, 128)}, ValueError, "of k must be a positive multiple of 8, but is 0"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_recorded(changes, error, message):
    arguments = to_device(
        {"lhs": torch.ones(188, 16), "rhs": torch.ones(6, 16, 24), "group_sizes": SIZES} | changes
    )
    position = torch_xla._XLAC.tape_position()
    with pytest.raises(error, match=f"gmm: .*{message}"):
        kernels.gmm(**arguments)
    assert torch_xla._XLAC.tape_position() == position


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "lhs_spec, rhs_spec",
    [
        (("x", None), ("y", None, None)),
        pytest.param(("y", None), (None, None, "x"), marks=pytest.mark.slow),
        pytest.param((None, "y"), ("x", "y", None), marks=pytest.mark.slow),
    ],
)
@on_devices()
def test_operands_that_are_split_stay_split(form, lhs_spec, rhs_spec):
    lhs, rhs, sizes = (
        torch.randn(96, 32),
        torch.randn(8, 32, 16),
        torch.tensor([9, 0, 40, 1, 0, 0, 30, 11]).int(),
    )
    operands = sharded(lhs, *lhs_spec), sharded(rhs, *rhs_spec), sizes.to("xla")
    with in_form(form):
        assert collectives(lambda: with_gradients(kernels.gmm, *operands)) <= {"all-reduce"}
        actual = with_gradients(kernels.gmm, *operands)
        torch_xla.sync()
    assert_near(actual, with_gradients(gmm, lhs, rhs, sizes))
    assert spec_of(actual[2]) == spec_of(operands[1])


@pytest.mark.parametrize("quantize_activation", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_8_bit_weights_are_scaled_by_output(dtype, quantize_activation):
    x, w, scales = (
        torch.randn(5, 96).to(dtype),
        torch.randint(-127, 128, (24, 96)).to(torch.int8),
        torch.rand(24),
    )
    rounded = x.float()
    if quantize_activation:
        steps = rounded.abs().amax(1, keepdim=True) / 127
        rounded = (rounded / steps).round() * steps
    operands = to_device((x, w, scales))
    actual = torch.ops.xla.quantized_matmul_int8(*operands, quantize_activation=quantize_activation)
    assert actual.dtype == dtype and met.executed_fallback_ops() == []
    assert_near(actual, rounded @ (w * scales[:, None]).T)
    with pytest.raises(ValueError, match="in_block_size must be positive"):
        kernels.quantized_matmul_int8(*operands, in_block_size=0)
