"""Float8 and grouped matmuls reach the vendor's kernels in programs for an H100. Nothing runs."""

import re

import pytest
import torch
from absent_gpu import h100_hlo_text
from targets.programs import only_recording, operand_dtypes, program, unknown
from torch.nn import functional

import torch_xla
from torch_xla.experimental.custom_kernel import quantized_matmul_int8

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def library_calls(compute):
    with only_recording():
        text = h100_hlo_text(program("cuda", [compute()]))
    assert " dot(" not in text
    return [line for line in text.splitlines() if "custom_call_target=" in line]


@pytest.mark.parametrize(
    ("dtypes", "scales", "is_fast"),
    [
        ((E4M3, E4M3), [(), ()], False),
        ((E5M2, E4M3), [(256, 1), (1, 128)], True),
        pytest.param((E4M3, E5M2), [(), ()], True, marks=pytest.mark.slow),
    ],
)
def test_scaled_mm_is_one_float8_call_of_cublaslt(dtypes, scales, is_fast):
    first, second = unknown(256, 512, dtype=dtypes[0]), unknown(128, 512, dtype=dtypes[1])
    rest = [unknown(*shape) for shape in scales] + [unknown(128, dtype=torch.bfloat16)]
    (call,) = library_calls(
        lambda: torch._scaled_mm(first, second.mT, *rest, out_dtype=torch.bfloat16, use_fast_accum=is_fast)
    )
    assert '"__cublas$lt$matmul$f8"' in call and ("HIGHEST" in call) != is_fast


def test_scaled_grouped_mm_is_one_too():
    rows, matrices = unknown(1024, 256, dtype=E4M3), unknown(8, 128, 256, dtype=E4M3)
    rest = unknown(1024), unknown(8, 128), unknown(8, dtype=torch.int32)
    (call,) = library_calls(lambda: torch._scaled_grouped_mm(rows, matrices.mT, *rest))
    assert '"__cublas$lt$matmul$f8"' in call


def test_quantized_activations_meet_their_weights_as_int8():
    x, weight, scales = (
        unknown(256, 512, dtype=torch.bfloat16),
        unknown(128, 512, dtype=torch.int8),
        unknown(128),
    )
    with only_recording():
        text = program(
            "cuda", [quantized_matmul_int8(x, weight, scales.bfloat16(), quantize_activation=True)]
        )
    assert operand_dtypes(text, "dot_general") == [{"i8"}]
    assert re.search(r"s32\[256,128\].*__cublas", h100_hlo_text(text))


def test_grouped_mm_is_one_batched_call_of_cublas():
    rows, matrices = unknown(1024, 256, dtype=torch.bfloat16), unknown(8, 256, 128, dtype=torch.bfloat16)
    ends = unknown(8, dtype=torch.int32)
    (call,) = library_calls(lambda: functional.grouped_mm(rows, matrices, offs=ends))
    assert "__cublas$" in call and re.search(r"= \(bf16\[16,128,128\]", call)


@pytest.mark.slow
def test_its_arithmetic_does_not_grow_with_the_experts():
    def gradients(rows, matrices, ends):
        product = functional.grouped_mm(rows, matrices, offs=ends)
        return torch.autograd.grad(product, (rows, matrices), product)

    like = {"dtype": torch.bfloat16, "device": "meta", "requires_grad": True}
    operands = torch.empty(8192, 256, **like), torch.empty(64, 256, 512, **like)
    plan = torch_xla.plan(gradients, *operands, torch.empty(64, dtype=torch.int32, device="meta"))
    assert plan.flops == 2 * (3 * 2 * 8192 * 256 * 512)
