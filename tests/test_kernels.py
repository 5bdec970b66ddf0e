"""Each kernel gives what its plain StableHLO and the CPU give, at awkward sizes too."""

import copy
import functools
import math
import os
import random
from unittest import mock

import plugin_under_test
import pytest
import torch
import torch.nn.functional as F
from support import compiles, make_graph_new, run_python, to_cpu, to_device
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

pytestmark = pytest.mark.skipif(plugin_under_test.DEVICE != "CPU", reason="only the CPU plugin has kernels")


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*inputs)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(
        result.device, result.dtype
    )
    wanted = [x for x in inputs if x.requires_grad]
    return [result.detach(), *torch.autograd.grad(result, wanted, weights)]


def both_ways(run, kernels):
    """The results of `run()` with the kernels, all of which it must call, and without."""
    results = []
    for setting in ("1", "0"):
        with mock.patch.dict(os.environ, LAZULI_KERNELS=setting):
            torch_xla.device(), torch_xla.sync()
            torch.manual_seed(2)
            result = run()
            program = xm.get_stablehlo()
            assert (
                all(f'"lazuli_{name}"' in program for name in kernels)
                if setting == "1"
                else "lazuli_" not in program
            )
            results.append(to_cpu(result))
    torch_xla.sync()
    assert met.executed_fallback_ops() == []
    return results


def check(kernels, function, *inputs):
    """Errors are measured against float64, and by the size of the result, since sums in any order round so."""
    exact = with_gradients(
        function, tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs)
    )
    for results in both_ways(lambda: with_gradients(function, to_device(inputs)), kernels.split()):
        for actual, expected in zip(results, exact, strict=True):
            size = expected.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5 * size, equal_nan=True)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (1, 300, 27),
        (3, 5000, 9),
        (4, 70, 1500),
        (5, 33, 65),
        (67, 257, 129),
        (300, 9, 700),
        (530, 520, 63),
        (17, 4, 4000),
    ],
)
def test_matmuls(rows, depth, columns):
    x, y, bias = torch.randn(rows, depth), torch.randn(depth, columns), torch.randn(columns)
    check(
        "matmul",
        lambda x, y, z, bias: torch.cat([torch.addmm(bias, x, y), F.linear(x, z)]),
        x,
        y,
        y.T.contiguous(),
        bias,
    )


def test_batches_of_matmuls_with_transposed_and_broadcast_sides():
    check(
        "matmul",
        lambda x, y, z: x.mT @ y.transpose(0, 1) @ z,
        torch.randn(5, 19, 35),
        torch.randn(19, 5, 70),
        torch.randn(1, 70, 21),
    )


@pytest.mark.parametrize(("native", "rows"), [("0", 131), ("1", 133), ("1", 7)])
def test_matmuls_in_bfloat16_round_once(native, rows, monkeypatch):
    monkeypatch.setenv("LAZULI_NATIVE_BF16", native)

    def matmuls(x, weight, bias):
        return F.linear(x, weight, bias), x.T @ x, x.expand(3, -1, -1) @ weight.T.expand(3, -1, -1)

    inputs = [torch.randn(shape).bfloat16() for shape in ((rows, 70), (129, 70), (129,))]
    exact = [result.bfloat16() for result in matmuls(*(x.double() for x in inputs))]
    for results in both_ways(lambda: matmuls(*to_device(inputs)), ["matmul"]):
        torch.testing.assert_close(list(results), exact)


@pytest.mark.parametrize("ends", [[3, 3, 75, 200], [0, 0, 0, 200], [1, 2, 130, 200]])
def test_grouped_matmuls(ends):
    def grouped(x, matrices):
        if x.is_xla:
            return F.grouped_mm(x, matrices.mT, offs=to_device(torch.tensor(ends, dtype=torch.int32)))
        return torch.cat(
            [rows @ matrix.T for rows, matrix in zip(x.tensor_split(ends[:-1]), matrices, strict=True)]
        )

    check("grouped_rows grouped_sums", grouped, torch.randn(200, 36), torch.randn(4, 68, 36))


def test_a_matmul_spreads_nan_and_infinity():
    x, y = torch.randn(40, 40), torch.randn(40, 40)
    x[3, 5], y[7, 9], y[5] = math.inf, math.nan, 0
    for result in both_ways(lambda: x.to("xla") @ y.to("xla"), ["matmul"]):
        torch.testing.assert_close(result, x @ y, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "image", "filter", "options"),
    [
        (F.conv2d, (3, 5, 19, 23), (17, 5, 3, 3), {"padding": 1}),
        (F.conv2d, (1, 16, 20, 21), (70, 16, 3, 2), {"stride": (2, 3), "padding": (0, 2)}),
        (F.conv2d, (5, 24, 13, 13), (24, 1, 7, 7), {"groups": 24, "padding": 3}),
        (F.conv2d, (2, 12, 17, 17), (30, 4, 3, 3), {"groups": 3, "dilation": 2}),
        (F.conv2d, (3, 64, 9, 9), (65, 64, 1, 1), {"stride": 2}),
        (F.conv2d, (3, 32, 19, 23), (48, 32, 3, 3), {"padding": 1}),
        (F.conv2d, (5, 80, 16, 15), (144, 80, 3, 3), {"padding": (0, 2)}),
        (
            F.conv2d,
            (3, 72, 21, 24),
            (72, 1, 3, 5),
            {"groups": 72, "stride": 2, "dilation": (2, 1), "padding": 2},
        ),
        (F.conv_transpose2d, (3, 16, 18, 18), (16, 32, 3, 3), {}),
        (F.conv1d, (3, 9, 301), (11, 9, 10), {"stride": 3}),
        (F.conv3d, (2, 3, 9, 8, 7), (10, 3, 3, 3, 3), {"padding": 1}),
        (F.conv_transpose2d, (3, 16, 11, 11), (16, 9, 3, 3), {"stride": 2, "output_padding": 1}),
    ],
)
def test_convolutions(function, image, filter, options):
    check(
        "convolution input_gradient filter_gradient",
        lambda x, w, bias: function(x, w, bias, **options),
        torch.randn(image),
        torch.randn(filter),
        torch.randn(filter[1 if function is F.conv_transpose2d else 0]),
    )


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 40))]
)
def test_convolutions_of_any_geometry(seed):
    choose = random.Random(seed).choice
    for form in "dense", "three by three", "depthwise":
        inputs, outputs = (
            choose([16, 32, 80] if form == "three by three" else [17, 40, 67]) for _ in range(2)
        )
        window, stride, dilation = (
            (choose(each), choose(each)) for each in ([1, 2, 3, 5], [1, 2, 3], [1, 1, 2])
        )
        options = {"stride": stride, "dilation": dilation, "padding": (choose([0, 1, 2]), choose([0, 1, 3]))}
        if form == "three by three":
            window, options = (3, 3), {"padding": options["padding"]}
        if form == "depthwise":
            outputs, options["groups"] = inputs, inputs
        check(
            "",
            functools.partial(F.conv2d, **options),
            torch.randn(choose([1, 3, 8]), inputs, choose([9, 30, 47]), choose([9, 32, 51])),
            torch.randn(outputs, inputs // options.get("groups", 1), *window),
            torch.randn(outputs),
        )


def test_an_infinite_pixel_reaches_only_the_windows_that_hold_it():
    x, weight = torch.randn(4, 16, 24, 24), torch.rand(16, 16, 3, 3) + 0.1
    x[1, 2, 5, 6], x[3, 0, 0, 23] = math.inf, math.nan
    check("convolution filter_gradient", functools.partial(F.conv2d, padding=1), x, weight)


def test_winograds_error_is_near_that_of_the_direct_form():
    x, weight = torch.randn(4, 64, 24, 24).relu() + 1, torch.randn(64, 64, 3, 3)
    exact = with_gradients(F.conv2d, [x.double(), weight.double()])
    ours, direct = both_ways(lambda: with_gradients(F.conv2d, to_device([x, weight])), ["convolution"])
    for one, other, expected in zip(ours, direct, exact, strict=True):
        assert (one - expected).norm() < 2 * (other - expected).norm()


def check_in_bfloat16(kernels, function, *inputs):
    """The result and each gradient are the exact ones, rounded once."""
    inputs = [x.bfloat16() for x in inputs]
    weights = torch.randn(function(*inputs).shape).bfloat16()

    def run(weights, *inputs):
        result = function(*(x.requires_grad_() for x in inputs))
        return [result.detach(), *torch.autograd.grad(result, inputs, weights)]

    exact = run(*(x.double() for x in (weights, *inputs)))
    for results in both_ways(lambda: run(*to_device([weights, *inputs])), kernels.split()):
        for actual, expected in zip(results, exact, strict=True):
            assert actual.dtype == torch.bfloat16
            size = expected.abs().max().item()
            torch.testing.assert_close(actual.double(), expected, rtol=2**-8, atol=1e-5 * size)


@pytest.mark.parametrize(
    ("function", "image", "filter", "options"),
    [
        (F.conv2d, (3, 5, 19, 23), (37, 5, 3, 3), {"padding": 1}),
        (F.conv2d, (1, 16, 20, 21), (70, 16, 3, 2), {"stride": (2, 3)}),
        (F.conv2d, (5, 24, 13, 13), (24, 1, 7, 7), {"groups": 24, "padding": 3}),
        (F.conv1d, (3, 9, 301), (11, 9, 10), {"stride": 3}),
        (F.conv_transpose2d, (3, 16, 11, 11), (16, 9, 3, 3), {"stride": 2}),
    ],
)
def test_convolutions_in_bfloat16_round_once(function, image, filter, options):
    check_in_bfloat16(
        "convolution input_gradient filter_gradient",
        lambda x, w, bias: function(x, w, bias, **options),
        torch.randn(image),
        torch.randn(filter),
        torch.randn(filter[1 if function is F.conv_transpose2d else 0]),
    )


def test_a_float32_convolution_of_widened_operands_is_not_rounded():
    x, weight = torch.randn(3, 5, 19, 23).bfloat16(), torch.randn(17, 5, 3, 3).bfloat16()
    for result in both_ways(lambda: F.conv2d(x.to("xla").float(), weight.to("xla").float()), ["convolution"]):
        torch.testing.assert_close(result, F.conv2d(x.float(), weight.float()))


def hiding_one_row(shape):
    mask = torch.rand(shape) > 0.3
    mask[..., 2, :] = False
    return mask


@pytest.mark.parametrize(
    ("queries", "keys", "mask", "options"),
    [
        (37, 37, None, {"is_causal": True}),
        (1100, 1100, None, {"is_causal": True}),
        (300, 530, lambda: hiding_one_row((300, 530)), {}),
        (9, 600, None, {"scale": 0.3}),
        (70, 41, None, {"is_causal": True}),
        (33, 45, lambda: hiding_one_row((2, 1, 33, 45)), {}),
        (33, 45, lambda: hiding_one_row((33, 45)), {}),
        (9, 45, lambda: torch.rand(2, 1, 1, 45) > 0.3, {}),
    ],
)
def test_attention(queries, keys, mask, options):
    def attend(query, key, value, *mask):
        return F.scaled_dot_product_attention(
            query.transpose(1, 2), key, value.transpose(1, 2), *mask, **options
        )

    inputs = torch.randn(2, queries, 3, 20), torch.randn(2, 3, keys, 20), torch.randn(2, keys, 3, 20)
    check("attention attention_gradient", attend, *inputs, *([mask()] if mask else []))


def test_attention_with_shared_heads_and_an_added_mask():
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask.to(query.dtype), enable_gqa=True)

    check(
        "attention",
        attend,
        torch.randn(1, 6, 50, 32),
        *torch.randn(2, 1, 2, 50, 32),
        torch.randint(-3, 3, (1, 6, 50, 50)),
    )


def test_the_fused_attention_has_a_plain_form_for_export():
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    mask = torch.where(hiding_one_row((40, 40)), 0.0, -math.inf)
    for options in ({"is_causal": True}, {"attn_mask": mask}):
        check(
            "attention",
            lambda *x, options=options: attend(
                *x, **tree_map_only(torch.Tensor, lambda m: m.to(x[0]), options)
            )[0],
            *torch.randn(3, 2, 2, 40, 16),
        )


def test_attentions_memory_grows_with_the_length_and_not_its_square():
    def gradient(x):
        return torch.autograd.grad(F.scaled_dot_product_attention(x, x, x, is_causal=True).sum(), x)

    def temporaries(length):
        x = torch.empty(1, 4, length, 32, device="meta", requires_grad=True)
        return torch_xla.plan(gradient, x, target=None).temporary_bytes

    assert temporaries(4096) <= 8.1 * temporaries(512)


def test_the_math_backend_keeps_attentions_second_derivative():
    def second(x):
        with sdpa_kernel(SDPBackend.MATH):
            y = F.scaled_dot_product_attention(x.requires_grad_(), x, x)
        return torch.autograd.grad(torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].sum(), x)

    x = torch.randn(1, 2, 64, 16) / 4
    torch.testing.assert_close(to_cpu(second(x.to("xla"))), second(x))


@pytest.mark.parametrize("shape", [(3, 701), (130, 17), (5, 61, 300), (1, 16384)])
def test_layer_norm(shape):
    def normalize(x, weight, bias):
        return torch.cat([F.layer_norm(x, shape[-1:], weight, bias), F.layer_norm(x, shape[-1:])])

    check("layer_norm layer_norm_gradient", normalize, torch.randn(shape) + 3, *torch.randn(2, shape[-1]))


@pytest.mark.parametrize("shape", [(5, 9, 13, 11), (3000, 33)])
def test_batch_norm(shape):
    def normalize(x, weight, bias):
        x = x.movedim(-1, 1) if x.dim() > 2 else x
        return F.batch_norm(x, None, None, weight, bias, training=True)

    check("column_moments column_sums", normalize, torch.randn(shape) + 3, *torch.randn(2, shape[-1]))


@pytest.mark.parametrize(
    ("shape", "groups"), [((3, 11, 13, 24), 4), ((2, 40, 40, 9), 9), ((2, 5, 6, 7, 16), 1)]
)
def test_group_norm_of_channels_that_lie_last(shape, groups):
    def normalize(x, weight, bias):
        return F.group_norm(x.movedim(-1, 1), groups, weight, bias)

    check("column_moments column_sums", normalize, torch.randn(shape) + 3, *torch.randn(2, shape[-1]))


def test_column_statistics_of_bfloat16_are_those_of_its_float32_copy():
    x, gradient = (torch.randn(2, 3000, 33) + 3).bfloat16()

    def statistics(x, gradient):
        weight = torch.ones(33, device=x.device, requires_grad=True)
        y, mean, inverse_deviation = torch.native_batch_norm(x, weight, None, None, None, True, 0.1, 1e-5)
        return (
            mean,
            inverse_deviation,
            x.sum(0, dtype=torch.float32),
            *torch.autograd.grad(y, weight, gradient),
        )

    kernels = ["column_moments", "column_sums"]
    narrow, _ = both_ways(lambda: statistics(*to_device((x, gradient))), kernels)
    wide, _ = both_ways(lambda: statistics(*to_device((x.float(), gradient.float()))), kernels)
    torch.testing.assert_close(narrow, wide)


def test_a_long_column_loses_no_digits():
    check("column_sums", lambda x: x.sum(0), torch.rand(300_001, 9))


def test_softmax_and_cross_entropy():
    x, labels = torch.randn(37, 1001) * 5, torch.randint(1001, (37,))
    x[:, 0], labels[labels == 0], labels[3] = -math.inf, 1, -100
    check("", lambda x, labels: F.cross_entropy(x, labels) + x.softmax(1), x, labels)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
def test_adam(optimizer):
    shapes = [(), (3,), (0, 2), (257, 513), (2, 3, 4, 5)]
    initial = nn.ParameterList(torch.randn(shape) for shape in shapes)
    initial[4].data = initial[4].data.to(memory_format=torch.channels_last)
    # Where the decay cancels a gradient, Adam scales what rounding has left of it up to a whole step.
    gradients = [
        [torch.randn(shape).sign() * (1.5 + torch.rand(shape)) for shape in shapes] for _ in range(3)
    ]

    def train(device):
        weights = copy.deepcopy(initial).to(device)
        stepper = optimizer(weights.parameters(), lr=0.1, weight_decay=0.2)
        for step, grads in enumerate(gradients):
            for i, weight in enumerate(weights):
                weight.grad = None if i == step else grads[i].to(device)
            stepper.step()
        return tree_leaves([[x.detach() for x in weights], stepper.state_dict()["state"]])

    with mock.patch.dict(os.environ, LAZULI_AUTO_SYNC="0"):
        for results in both_ways(lambda: train("xla"), ["adam"]):
            torch.testing.assert_close(results, train("cpu"))
        with mock.patch.dict(os.environ, LAZULI_COMPILE="auto"):
            results = train("xla")
            _novelty = make_graph_new()
            torch.testing.assert_close(to_cpu(results), train("cpu"))


@pytest.mark.parametrize("length", [1, 7, 40_001])
def test_random_bits(length):
    def draw():
        return [torch.rand(length, dtype=dtype, device="xla") for dtype in (torch.float32, torch.float64)]

    torch.testing.assert_close(*both_ways(draw, ["random_bits"]), rtol=0, atol=0)


def test_a_kernel_leaves_this_threads_settings_alone():
    torch.set_num_threads(2)
    try:
        (torch.ones(32, 32).to("xla") @ torch.ones(32, 32).to("xla")).cpu()
        assert torch.get_num_threads() == 2 and not torch.is_inference_mode_enabled()
    finally:
        torch.set_num_threads(1)


def test_the_choice_of_native_bfloat16_is_part_of_the_key(monkeypatch):
    x = to_device(torch.randn(67, 67).bfloat16())
    for count, native in enumerate("01", 1):
        monkeypatch.setenv("LAZULI_NATIVE_BF16", native)
        (x @ x).cpu()
        assert compiles() == count


def test_kernels_can_be_turned_off_by_name():
    program = """
        import torch, torch_xla.core.xla_model as xm
        x = torch.ones(64, 64).to("xla")
        text = xm.get_stablehlo([torch.layer_norm(x @ x, [64]).sum(0)])
        print(*(f"lazuli_{name}" in text for name in ("matmul", "layer_norm", "column_sums")))
    """
    assert run_python(program, LAZULI_KERNELS_OFF="matmul, columns").stdout == "False True False\n"
    with pytest.raises(AssertionError, match="LAZULI_KERNELS_OFF names 'matmuls', which is none of matmul, "):
        run_python(program, LAZULI_KERNELS_OFF="matmuls")


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_with_narrower_instructions(capability):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX512", "AVX2" if capability == "default" else ""):
        pytest.skip("the processor has no wider ones")
    arguments = [__file__, "-q", "-p", "no:cacheprovider", "-m", "not slow"]
    run_python(f"import pytest; raise SystemExit(pytest.main({arguments}))", ATEN_CPU_CAPABILITY=capability)
