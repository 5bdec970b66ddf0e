"""Each device calls a kernel on its own part of what is split along one axis."""

import copy

import plugin_under_test
import pytest
import torch
import torch.nn.functional as F
from on_devices import assert_close, on_devices, sharded
from workloads import gpt, resnet

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs

pytestmark = pytest.mark.skipif(plugin_under_test.DEVICE != "CPU", reason="only the CPU plugin has kernels")

ALL = ("x", "y")


def split(tensor, axis):
    return sharded(tensor, *[ALL if i == axis else None for i in range(tensor.dim())])


def check(kernel, function, inputs, axes):
    inputs = [each.requires_grad_() for each in inputs]
    on_device = list(map(split, inputs, axes))
    actual, expected = function(*on_device), function(*inputs)
    assert f'"lazuli_{kernel}"' in xm.get_stablehlo([actual])
    weights = torch.randn_like(expected)
    actual = [actual, *torch.autograd.grad(actual, on_device, weights.to("xla"))]
    torch_xla.sync()
    for got, wanted in zip(actual, [expected, *torch.autograd.grad(expected, inputs, weights)], strict=True):
        assert_close(got, wanted, rtol=0, atol=2e-6 * wanted.abs().max().item())


@pytest.mark.parametrize(
    "axes", [(0, None, None), (0, 0, 0), (1, 1, None), (None, 1, 0), (None, 0, None), (1, 0, 0)]
)
@on_devices()
def test_a_linear_layer_split_any_way(axes):
    check("matmul", F.linear, [torch.randn(24, 40), torch.randn(72, 40), torch.randn(72)], axes)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (1, 0), (2, 1), (None, 2)])
@on_devices()
def test_batched_matmuls_split_any_way(axes):
    check("matmul", torch.bmm, [torch.randn(8, 24, 16), torch.randn(8, 16, 40)], axes)


@pytest.mark.parametrize("mask_shape", [(9, 9), (1, 2, 9, 9), (16, 1, 9, 9)])
@on_devices()
def test_attention_with_a_mask_of_any_batch(mask_shape):
    mask = torch.randn(mask_shape)

    def attend(*arrays):
        return F.scaled_dot_product_attention(*arrays, mask.to(arrays[0].device))

    check("attention", attend, list(torch.randn(3, 16, 2, 9, 8)), (0, 0, 0))


@on_devices()
def test_normalisation_of_a_split_sequence():
    inputs = [torch.randn(1, 64, 33), torch.randn(33), torch.randn(33)]
    check("layer_norm", lambda x, *rest: F.layer_norm(x, (33,), *rest), inputs, (1, None, None))


@pytest.mark.parametrize("offset", [0, 100])
@on_devices()
def test_batch_norm_joins_the_moments_of_parts_that_differ(offset):
    x = torch.randn(64, 40) + torch.arange(64.0)[:, None] + offset
    inputs = [x, torch.randn(40), torch.randn(40)]
    check(
        "column_moments", lambda x, *rest: F.batch_norm(x, None, None, *rest, True), inputs, (0, None, None)
    )


@on_devices()
def test_group_norm_after_a_convolution():
    def normalize(x, filters, weight, bias):
        return F.group_norm(F.conv2d(x, filters), 4, weight, bias)

    inputs = [torch.randn(16, 8, 6, 6), torch.randn(16, 8, 1, 1), torch.randn(16), torch.randn(16)]
    check("column_moments", normalize, inputs, (0, None, None, None))


@pytest.mark.parametrize("spec", [(None, None), (ALL, None), ("x", None), ("x", "y")])
@on_devices()
def test_adam_calls_its_kernel_only_on_replicated_parameters(spec):
    plain, x = torch.randn(16, 24).requires_grad_(), torch.randn(32, 16)
    weight = sharded(plain.detach(), *spec).requires_grad_()
    for parameter, batch in (plain, x), (weight, split(x, 0)):
        optimizer = torch.optim.AdamW([parameter], lr=0.1)
        for _ in range(3):
            torch_xla.sync()
            optimizer.zero_grad()
            (batch @ parameter).square().mean().backward()
            optimizer.step()
    assert ('"lazuli_adam"' in xm.get_stablehlo([weight])) == (spec == (None, None))
    assert_close(weight, plain)


@pytest.mark.parametrize(
    ("build", "options", "kernels"),
    [
        (
            gpt,
            {"depth": 1, "width": 32, "length": 16, "vocabulary": 64},
            "matmul attention_gradient layer_norm",
        ),
        (resnet, {"widths": (8, 16), "batch": 8, "pixels": 16}, "convolution input_gradient filter_gradient"),
    ],
)
@on_devices()
def test_a_data_parallel_step_calls_kernels_and_exchanges_no_activations(build, options, kernels):
    plain, batch = build(**options)
    model = xs.to_placeholders(copy.deepcopy(plain))
    inputs = [split(each, 0) for each in batch]
    collectives = xs.plan_step(lambda: model(*inputs).backward(), model).collectives
    assert list(collectives) == ["all-reduce"]

    model = copy.deepcopy(plain).to("xla")
    model(*inputs).backward()
    program = xm.get_stablehlo([each.grad for each in model.parameters()])
    assert all(f'"lazuli_{kernel}"' in program for kernel in kernels.split())
    torch_xla.sync()
    plain(*batch).backward()
    for actual, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(actual.grad, expected.grad)
