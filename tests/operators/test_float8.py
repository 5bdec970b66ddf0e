"""The 8-bit floats, and the matmuls that take them with scales."""

import pytest
import torch
from support import assert_same_as_cpu, to_cpu, to_device
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType

import torch_xla.debug.metrics as met

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
DTYPES = [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, E8M0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts_round_and_overflow_as_pytorchs(dtype):
    every_bfloat16 = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    normal = every_bfloat16[every_bfloat16.abs() >= torch.finfo(torch.float32).tiny]
    for x in normal, torch.cat([normal.float() * 1.001, torch.tensor([0.0, -0.0, torch.nan])]):
        assert_same_as_cpu(lambda x: x.to(dtype).float().clamp(min=2**-126), x, atol=0, rtol=0)
        assert_same_as_cpu(lambda x: x.to(dtype).float().clamp(max=0), x, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_number_survives_views_and_widening(dtype):
    x = torch.arange(1, 256).to(torch.uint8).view(dtype).view(15, 17)
    assert_same_as_cpu(lambda x: torch.cat([x.mT[2:], x.mT[:2]]).contiguous().float(), x, atol=0, rtol=0)


def operands(first=E4M3, second=E4M3, rows=32, terms=64, columns=48):
    return torch.randn(rows, terms).to(first), torch.randn(columns, terms).to(second).mT


def assert_near(found, exact, dtype):
    """Two roundings of the largest element, or for float32 what `assert_close` allows it."""
    assert found.dtype == dtype and met.executed_fallback_ops() == []
    bound = max(2 * torch.finfo(dtype).eps, 1.3e-6) * exact.abs().max()
    assert (to_cpu(found).double() - exact).abs().max() <= bound


@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E5M2, E4M3), (torch.float8_e4m3fnuz,) * 2], ids=str)
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16])
def test_scaled_mm_is_the_product_of_the_scaled_matrices(dtypes, by_row, out_dtype):
    first, second = operands(*dtypes)
    scales = (torch.rand(32, 1), torch.rand(1, 48)) if by_row else (torch.rand(()), torch.rand(1))
    bias = torch.randn(48).to(out_dtype)
    exact = (first.double() * scales[0]) @ (second.double() * scales[1]) + bias.double()
    found = torch._scaled_mm(*to_device((first, second, *scales, bias)), out_dtype=out_dtype)
    assert_near(found, exact, out_dtype)


def test_the_result_is_float8_by_default_and_may_be_given():
    def multiply(*arguments):
        out = arguments[0].new_empty(0, dtype=torch.float32)
        return torch._scaled_mm(*arguments).float(), torch._scaled_mm(
            *arguments, out_dtype=out.dtype, out=out
        )

    assert_same_as_cpu(multiply, *operands(), torch.tensor(0.5), torch.tensor(2.0))


def spread(scale, rows, terms):
    return scale.double().repeat_interleave(rows, 0).repeat_interleave(terms, 1)


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16])
def test_scales_for_blocks_of_128(out_dtype):
    first, second = operands(rows=16, terms=384, columns=256)
    of_first, of_second = torch.rand(16, 3), torch.rand(3, 2)
    exact = (first.double() * spread(of_first, 1, 128)) @ (second.double() * spread(of_second, 128, 128))
    first, second, of_first, of_second = to_device((first, second, of_first, of_second))
    assert_near(torch._scaled_mm(first, second, of_first, of_second, out_dtype=out_dtype), exact, out_dtype)
    padded = functional.pad(of_second, (0, 0, 0, 1))
    recipes = of_first, ScalingType.BlockWise1x128, padded, ScalingType.BlockWise128x128
    assert_near(functional.scaled_mm(first, second, *recipes, output_dtype=out_dtype), exact, out_dtype)


@pytest.mark.slow
@pytest.mark.parametrize("swizzle", [SwizzleType.NO_SWIZZLE, SwizzleType.SWIZZLE_32_4_4])
def test_microscaling(swizzle):
    from torch.testing._internal.common_quantized import to_blocked

    first, second = operands(rows=130, terms=160, columns=16)
    scales = [(2.0 ** torch.randint(-3, 3, (size, 5))).to(E8M0) for size in (130, 16)]
    exact = (first.double() * spread(scales[0], 1, 32)) @ (second.mT.double() * spread(scales[1], 1, 32)).mT
    scales = to_device(scales if swizzle == SwizzleType.NO_SWIZZLE else list(map(to_blocked, scales)))
    recipes = scales[0], ScalingType.BlockWise1x32, scales[1], ScalingType.BlockWise1x32, swizzle, swizzle
    assert_near(functional.scaled_mm(*to_device((first, second)), *recipes), exact, torch.bfloat16)


@pytest.mark.parametrize("recipe", [ScalingType.TensorWise, ScalingType.RowWise])
def test_the_public_function_takes_recipes(recipe):
    first, second = operands()
    scales = (
        (torch.rand(32, 1), torch.rand(1, 48)) if recipe == ScalingType.RowWise else torch.rand(2).unbind()
    )
    exact = (first.double() * scales[0]) @ (second.double() * scales[1])
    first, second, scale_a, scale_b = to_device((first, second, *scales))
    assert_near(functional.scaled_mm(first, second, scale_a, recipe, scale_b, recipe), exact, torch.bfloat16)


ENDS = [16, 16, 48]
# The shapes of the operands and of their scales. PyTorch wants multiples of 16.
GROUPED = {
    "rows": [(48, 16), (3, 16, 32), (48,), (3, 32)],
    "columns": [(3, 32, 16), (16, 48), (3, 32), (48,)],
    "sums": [(32, 48), (48, 16), (3 * 32,), (3 * 16,)],
    "batches": [(3, 48, 16), (3, 16, 32), (3, 48), (3, 32)],
}


@pytest.mark.parametrize("form", GROUPED)
def test_scaled_grouped_mm_scales_each_groups_rows_and_columns(form):
    first, second, scale_a, scale_b = (torch.rand(shape) for shape in GROUPED[form])
    first, second = first.to(E4M3), second.to(E4M3).mT.contiguous().mT
    parts = []
    for group, own in enumerate(map(slice, [0, *ENDS], ENDS)):
        a, b = first.double(), second.double()
        if form == "sums":
            scales = scale_a.view(3, -1)[group], scale_b.view(3, -1)[group]
            parts.append(a[:, own] @ b[own] * torch.outer(*scales))
        else:
            left, right = (own if form == "rows" else group), (own if form == "columns" else group)
            product = a[left] @ (b[:, own] if form == "columns" else b[group])
            parts.append(product * torch.outer(scale_a[left], scale_b[right]))
    exact = torch.cat(parts, int(form == "columns")) if form in ("rows", "columns") else torch.stack(parts)
    ends = None if form == "batches" else torch.tensor(ENDS, dtype=torch.int32)
    first, second, scale_a, scale_b, ends = to_device((first, second, scale_a, scale_b, ends))
    assert_near(torch._scaled_grouped_mm(first, second, scale_a, scale_b, ends), exact, torch.bfloat16)
    recipes = scale_a, ScalingType.RowWise, scale_b, ScalingType.RowWise
    assert_near(functional.scaled_grouped_mm(first, second, *recipes, offs=ends), exact, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_weights_with_a_scale_for_each_row(dtype):
    x, scales = torch.randn(4, 64).to(dtype), torch.rand(16).to(dtype)
    weight = torch.randint(-128, 128, (16, 64), dtype=torch.int8)
    exact = x.double() @ weight.double().mT * scales.double()
    assert_near(torch._weight_int8pack_mm(*to_device((x, weight, scales))), exact, dtype)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b, one: torch._scaled_mm(a, a, one, one), "cannot be multiplied"),
        (lambda a, b, one: torch._scaled_mm(a.float(), b, one, one), "two matrices of float8"),
        (lambda a, b, one: torch._scaled_mm(a, b, one.expand(32), one), "Invalid scaling configuration"),
        (lambda a, b, one: torch._scaled_mm(a, b, one.half(), one), "scale_a must be float32"),
        (lambda a, b, one: torch._scaled_mm(a, b, one, one, one), "the bias must be 48 floats"),
        (lambda a, b, one: torch._scaled_grouped_mm(a[None], b[None], one, one), "only row-wise scales"),
        (
            lambda a, b, one: functional.scaled_mm(a, b, one, ScalingType.RowWise, one, ScalingType.RowWise),
            r"scale_a must have the shape \[32, 1\]",
        ),
    ],
)
def test_bad_arguments_raise_at_the_call(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(*to_device((*operands(), torch.ones(1))))
