"""Attention in programs for an H100. They are compiled, and not run."""

import json
import re

import pytest
import torch
from absent_gpu import h100_hlo_text
from targets.programs import only_recording, program, unknown
from torch.nn import functional

import torch_xla


def gradients(query, key, value, mask=None, **options):
    result = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)
    return torch.autograd.grad(result, (query, key, value), result)


def plan_of(length, mask=None, key_heads=4, **options):
    def array(heads):
        return torch.empty(1, heads, length, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)

    masks = [] if mask is None else [torch.empty(length, length, dtype=mask, device="meta")]
    arrays = array(16), array(key_heads), array(key_heads)
    return torch_xla.plan(lambda *x: gradients(*x, **options), *arrays, *masks)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"is_causal": True, "dropout_p": 0.1}, id="causal with dropout"),
        pytest.param({"mask": torch.bool}, id="boolean mask", marks=pytest.mark.slow),
        pytest.param({"mask": torch.bfloat16}, id="additive mask", marks=pytest.mark.slow),
        pytest.param({"key_heads": 16}, id="no mask", marks=pytest.mark.slow),
    ],
)
def test_temporaries_are_linear_in_the_length(options):
    short, long = (plan_of(length, **options).temporary_bytes for length in (8192, 16384))
    assert long <= 2.2 * short


def test_a_mask_that_the_step_makes_is_never_whole():
    def step(x, is_token):
        causal = torch.ones(16384, 16384, dtype=torch.bool, device="xla").tril()
        return gradients(x, x, x, torch.where(causal & is_token[:, None, None], 0, -torch.inf).to(x.dtype))

    x = torch.empty(2, 1, 16384, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    plan = torch_xla.plan(step, x, torch.empty(2, 16384, dtype=torch.bool, device="meta"))
    assert plan.temporary_bytes < 16384**2 / 4


@pytest.mark.parametrize(
    "length", [1025, pytest.param(1537, marks=pytest.mark.slow), pytest.param(4096, marks=pytest.mark.slow)]
)
def test_blocks_cost_little_more_arithmetic_than_the_six_plain_matmuls(length):
    plan = plan_of(length)
    plain = 6 * 2 * 16 * length**2 * 128
    assert plain <= plan.flops <= 1.4 * plain and not plan.has_open_loop


@pytest.mark.slow
def test_causality_skips_nearly_half_the_blocks():
    assert plan_of(8192, is_causal=True).flops == plan_of(8192).flops * 9 // 16


@pytest.fixture
def cudnn(monkeypatch):
    monkeypatch.setenv("LAZULI_CUDNN_ATTENTION", "1")


def program_of(queries=256, keys=256, features=64, dtype=torch.bfloat16, mask=None, **options):
    sizes = (8, queries), (2, keys), (2, keys)
    arrays = [unknown(2, *size, features, dtype=dtype).requires_grad_() for size in sizes]
    with only_recording():
        return program("cuda", gradients(*arrays, mask and unknown(*mask[0], dtype=mask[1]), **options))


def cudnn_calls(text):
    return re.findall(r"__cudnn\$fmha(\w+)", text)


def test_a_plan_counts_cudnns_arithmetic(cudnn):
    assert plan_of(2048).flops == 2 * plan_of(2048, is_causal=True).flops == 7 * 2 * 16 * 2048**2 * 128


def test_cudnn_is_opt_in():
    assert cudnn_calls(program_of()) == []


@pytest.mark.parametrize(
    ("options", "name", "mask_type"),
    [
        ({"is_causal": True, "scale": 0.25}, "Softmax", "CAUSAL"),
        ({"queries": 1100, "keys": 1301, "dtype": torch.float16}, "Softmax", "NO_MASK"),
        (
            {"queries": 2048, "keys": 2048, "mask": ((2, 1, 2048, 2048), torch.bool)},
            "ScaleBiasSoftmax",
            "NO_MASK",
        ),
    ],
)
def test_cudnn_gets_both_passes(cudnn, options, name, mask_type):
    text = h100_hlo_text(program_of(**options))
    calls = [line for line in text.splitlines() if cudnn_calls(line)]
    assert cudnn_calls(text) == [name, name + "Backward"] and "cublas" not in text
    for call in calls:
        config = json.loads(call.partition("backend_config=")[2])["cudnn_fmha_backend_config"]
        assert (config["fmha_scale"], config["mask_type"]) == (options.get("scale", 0.125), mask_type)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float32},
        {"features": 60},
        {"features": 256},
        {"queries": 1},
        {"queries": 512, "is_causal": True},
        {"queries": 2048, "keys": 2048, "dropout_p": 0.1},
        {"mask": ((2, 1, 1, 256), torch.bool)},
        {"keys": 255, "mask": ((256, 255), torch.bool)},
        {"queries": 2048, "keys": 2048, "mask": ((2048, 2048), torch.float32)},
    ],
    ids=str,
)
def test_what_cudnn_does_not_take_keeps_our_own_form(cudnn, options):
    text = program_of(**options)
    assert cudnn_calls(text) == [] and "dot_general" in text


@pytest.mark.slow
def test_the_calls_describe_their_matmuls_as_jaxs_do(cudnn):
    from jax._src.cudnn import fused_attention_stablehlo as fused
    from jax._src.interpreters import mlir

    calls = [line for line in program_of(is_causal=True).splitlines() if cudnn_calls(line)]
    for is_gradient, call in enumerate(calls):
        ours = json.loads(re.search(r'backend_config = "(.*?)"', call)[1].replace("\\22", '"'))
        with mlir.make_ir_context():
            sizes, layout = (2, 8, 256, 256), fused.AttentionLayout.BTNH.value
            jaxs = fused.create_dot_product_attention_backend_config_base(
                *sizes, mlir.ir.BF16Type.get(), 0.125, fused.MaskType.CAUSAL, layout, is_gradient
            )
        ours, jaxs = (each["cudnn_fmha_backend_config"] for each in (ours, jaxs))
        matmuls = {name: axes for name, axes in jaxs.items() if name.endswith("dimension_numbers")}
        assert len(matmuls) == 2 + 2 * is_gradient
        for name, axes in matmuls.items():
            assert ours[name] == {role: list(map(int, each)) for role, each in axes.items()}
