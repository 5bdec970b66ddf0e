"""`custom_kernel.flash_attention`, against its formula on the CPU."""

import pytest
import torch
from on_devices import assert_close, grid, on_devices, spec_for, spec_of
from support import to_cpu, to_device

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
from torch_xla.experimental.custom_kernel import flash_attention


def formula(q, k, v, causal=False, q_segment_ids=None, kv_segment_ids=None, sm_scale=1.0, ab=0):
    scores = (q @ k.mT + ab) * sm_scale
    if causal:
        later = torch.arange(k.shape[-2]) > torch.arange(q.shape[-2]).unsqueeze(1)
        scores = scores.masked_fill(later, -torch.inf)
    if q_segment_ids is not None:
        apart = q_segment_ids.unsqueeze(-1) != kv_segment_ids.unsqueeze(-2)
        scores = scores.masked_fill(apart.unsqueeze(-3), -torch.inf)
    return scores.softmax(-1) @ v


def operands(extras, batch=(2,), queries=16, keys=24):
    def segments(length):
        starts = torch.arange(torch.Size(batch).numel()).view(*batch, 1) + 3
        return (torch.arange(length) >= starts).int()

    tensors = {name: torch.randn(*batch, 4, queries if name == "q" else keys, 16) / 2 for name in "qkv"}
    if "segments" in extras:
        tensors |= {"q_segment_ids": segments(queries), "kv_segment_ids": segments(keys)}
    if "bias" in extras:
        tensors["ab"] = torch.randn(*batch, 4, queries, keys)
    return tensors


def with_gradients(function, tensors, **options):
    leaves = [each.requires_grad_() for each in tensors.values() if each.is_floating_point()]
    result = function(**tensors, **options)
    return result, *torch.autograd.grad(result.square().sum(), leaves)


@pytest.mark.parametrize(
    "extras, batch, options",
    [
        ("", (2,), {}),
        ("", (2,), {"causal": True, "sm_scale": 0.25}),
        ("segments", (2,), {"causal": True}),
        ("bias", (2,), {"sm_scale": 0.5}),
        ("segments bias", (2, 3), {"causal": True, "sm_scale": 0.5}),
    ],
)
def test_values_and_gradients_follow_the_formula(extras, batch, options):
    tensors = operands(extras, batch)
    actual = with_gradients(flash_attention, to_device(tensors), **options)
    torch_xla.sync()
    torch.testing.assert_close(to_cpu(actual), with_gradients(formula, tensors, **options))
    assert met.executed_fallback_ops() == []


@pytest.mark.parametrize("device", ["xla", "cpu"])
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_float_segments_and_a_bias_that_broadcasts_suit_any_batch(batch, device):
    tensors = operands("segments", batch) | {"ab": torch.randn(4, 1, 24)}
    tensors |= {name: tensors[name] / 2 for name in ("q_segment_ids", "kv_segment_ids")}
    actual = flash_attention(**{name: each.to(device) for name, each in tensors.items()}, causal=True)
    torch.testing.assert_close(actual.cpu(), formula(**tensors, causal=True))


def test_segments_need_no_mask_of_all_the_scores():
    q, ids = torch.ones(1, 1, 16384, 8, device="xla"), torch.ones(1, 16384, device="xla")
    plan = torch_xla.plan(lambda: flash_attention(q, q, q, True, ids, ids), target=None)
    assert plan.temporary_bytes < 16384**2 / 8


def test_a_float32_bias_that_broadcasts_suits_bfloat16_operands():
    tensors = {name: each.bfloat16() for name, each in operands("").items()} | {"ab": torch.randn(24)}
    expected = formula(**{name: each.float() for name, each in tensors.items()}, sm_scale=0.25).bfloat16()
    actual = flash_attention(**to_device(tensors), sm_scale=0.25)
    torch.testing.assert_close(actual.cpu(), expected, atol=2**-8, rtol=2**-7)


def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients():
    tensors = operands("segments")
    tensors["q_segment_ids"][:, 5] = 7
    result, *gradients = to_cpu(with_gradients(flash_attention, to_device(tensors)))
    assert not result[:, :, 5].any() and all(each.isfinite().all() for each in gradients)


@pytest.mark.slow
def test_the_function_and_the_operator_compile_whole():
    def both(q, k, v, **rest):
        return torch.ops.xla.flash_attention(q, k, v, True) + flash_attention(q, k, v, **rest)

    tensors = operands("segments bias")
    actual = with_gradients(torch.compile(both, backend="openxla", fullgraph=True), to_device(tensors))
    expected = with_gradients(
        lambda q, k, v, **rest: formula(q, k, v, True) + formula(q, k, v, **rest), tensors
    )
    torch.testing.assert_close(to_cpu(actual), expected)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"k": torch.ones(2, 1, 24, 16)}, r"but got \[2, 4, 16, 16\], \[2, 1, 24, 16\] and"),
        ({"q": torch.ones(16)}, "expected q of the shape"),
        ({"kv_segment_ids": None}, "both q_segment_ids and kv_segment_ids"),
        ({"q_segment_ids": torch.ones(2, 1)}, r"q_segment_ids of the shape \[2, 16\], but got \[2, 1\]"),
        ({"ab": torch.ones(24, 16)}, r"does not broadcast to \[2, 4, 16, 24\]"),
        ({"partition_spec": (0, None, None, None)}, "there is no mesh"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=f"flash_attention: .*{message}"):
        flash_attention(**to_device(operands("segments") | change))


@pytest.mark.parametrize(
    "extras, partition_spec", [("", ("x", "y", None, None)), ("segments bias", ("x", None, "y", None))]
)
@on_devices()
def test_a_partition_spec_shards_the_result_and_keeps_its_values(extras, partition_spec):
    tensors = operands(extras)
    xs.set_global_mesh(None if extras else grid())
    options = {"partition_spec": partition_spec, "mesh": grid() if extras else None}
    actual = with_gradients(flash_attention, to_device(tensors), causal=True, **options)
    torch_xla.sync()
    assert {spec_of(each) for each in actual[:4]} == {spec_for(*partition_spec)}
    for each, expected in zip(actual, with_gradients(formula, tensors, causal=True), strict=True):
        assert_close(each, expected)
