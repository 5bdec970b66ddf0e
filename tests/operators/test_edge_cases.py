"""The inputs that OpInfo's first samples rarely hold."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, compiles, to_cpu, to_device
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, SampleInput, UnaryUfuncInfo

import torch_xla.debug.metrics as met
from operators.opinfo import Call, accepted_by_cpu, assert_matches_cpu, calls_of, cases, entries_for

FLOAT32_ENTRIES = entries_for(torch.float32)
EXTREMES = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 100.0, -100.0])


def of_kind(*kinds):
    return [entry for entry in FLOAT32_ENTRIES if isinstance(entry, kinds)]


def with_tensors(entry, *tensors):
    """The entry's first sample, with these in the place of its first arguments."""
    call = calls_of(entry, torch.float32)[0]
    call.args = (*tensors, *call.args[len(tensors) :])
    return call


@pytest.mark.parametrize(
    "entry", cases("extremes", of_kind(UnaryUfuncInfo, BinaryUfuncInfo), quick_share=0.3)
)
@pytest.mark.compiled
def test_pointwise_operators_on_nan_infinities_and_zeros(entry):
    operands = [EXTREMES] if isinstance(entry, UnaryUfuncInfo) else [EXTREMES[:, None], EXTREMES]
    if "_polynomial_" in entry.name:  # For NaN, the CPU's kernels return a variable that they never set.
        operands[0] = operands[0][1:]
    assert_matches_cpu(entry, lambda call: call(entry), [with_tensors(entry, *operands)])


@pytest.mark.parametrize("entry", cases("reduced_extremes", of_kind(ReductionOpInfo), quick_share=0.3))
def test_reductions_on_nan_infinities_and_nothing(entry):
    pairs = torch.cartesian_prod(EXTREMES, EXTREMES)
    samples = [
        SampleInput(pairs, dim=1),
        SampleInput(torch.tensor(2.0), dim=0),
        SampleInput(torch.tensor(2.0)),
    ]
    samples += [SampleInput(torch.ones(0, 3), dim=dim) for dim in (0, 1)]
    for sample in samples:
        sample.args = next(entry.generate_args_kwargs(sample.input))[0]

    def run(call):
        return call(entry)

    assert_matches_cpu(entry, run, accepted_by_cpu(run, map(Call, samples)))


def degenerate_calls(entry):
    calls = calls_of(entry, torch.float32, limit=None)
    tensors = [call for call in calls if isinstance(call.args[0], torch.Tensor)]
    scalars = [call for call in tensors if call.args[0].dim() == 0]
    empties = [call for call in tensors if any(tensor.numel() == 0 for tensor in call.tensors())]
    return scalars[:1] + scalars[1:][-1:] + empties[:1] + empties[1:][-1:]


@pytest.mark.parametrize("entry", cases("degenerate", FLOAT32_ENTRIES, quick_share=0.05))
def test_0d_and_empty_samples(entry):
    assert_matches_cpu(entry, lambda call: call(entry), degenerate_calls(entry))


@pytest.mark.parametrize(
    "function",
    [
        operator.add,
        *(
            pytest.param(function, marks=pytest.mark.slow)
            for function in (operator.mul, operator.truediv, operator.pow, operator.eq, torch.logical_and)
        ),
    ],
)
def test_promotion_with_numbers_and_0d_tensors(function, device):
    dtypes = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.complex64]
    scalars = [
        torch.tensor(2).to(dtype) for dtype in (torch.int32, torch.float16, torch.float64, torch.complex128)
    ]
    numbers = [] if function is torch.logical_and else [True, 2, 1.5, 2j]
    actual, expected = [], []
    for dtype, other, shape in itertools.product(dtypes, numbers + scalars, [(2,), ()]):
        x = torch.full(shape, 3).to(dtype)
        if (
            str(torch.result_type(x, other)) == "torch.bcomplex32"
        ):  # Newer versions have it, and XLA does not.
            continue
        for apply in (function, lambda x, y: function(y, x)):
            try:
                expected.append(apply(x, other))
            except NotImplementedError:
                continue
            actual.append(apply(x.to(device), other))
    assert all(result.is_xla for result in actual)
    torch.testing.assert_close(to_cpu(actual), expected)
    assert met.executed_fallback_ops() == []


def test_a_number_is_not_rounded_to_a_16_bit_tensors_dtype():
    assert_same_as_cpu(lambda x: x * 1e5, torch.tensor([1e-3, 0.25], dtype=torch.float16), rtol=0, atol=0)


def test_integers_become_the_default_dtype(device):
    torch.set_default_dtype(torch.float64)
    try:
        assert_same_as_cpu(lambda x: (x / 3, x.sqrt(), x * 0.1), torch.arange(4))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x - True,
        lambda x: x.bool() - x,
        lambda x: x**-3,
        lambda x: x.add_(0.5),
        lambda x: x.to(torch.int8).clamp(min=1000),
        lambda x: x.to(torch.uint8).random_(0, 300),
        lambda x: torch.addcdiv(x.float(), x, x),
        lambda x: x.float() @ x.double(),
        lambda x: x + torch.ones(3, device="meta" if x.is_cpu else "cpu"),
    ],
)
def test_mistakes_that_promotion_could_hide_are_refused(mistake, device):
    for x in (torch.arange(3), torch.arange(3, device=device)):
        with pytest.raises(RuntimeError):
            mistake(x)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32], ids=str)
def test_a_bound_beyond_an_integers_range_does_what_this_pytorch_does(dtype):
    def outcome(device, low, high):
        try:
            return torch.tensor([0, 1, 127], dtype=dtype, device=device).clamp(low, high).tolist()
        except RuntimeError:
            return "refused"

    for bounds in itertools.product([None, -(2**40), -1000, -1, 1, 1000, 2**40, 0.5], repeat=2):
        assert outcome("xla", *bounds) == outcome("cpu", *bounds), bounds


@pytest.mark.parametrize("view", [torch.conj, torch._neg_view, lambda x: x.conj().imag])
def test_conjugate_and_negative_views_are_read_and_written(view):
    def use(x, y):
        x = x.clone()
        seen, y = view(x), view(y)
        read = [
            seen + y,
            seen @ y.mT,
            seen.sum(0),
            seen[[0, 2]],
            torch.cat([seen, y]),
            seen.flip(0),
            seen[0].dot(y[1]),
        ]
        read += [torch.fft.fft(seen), seen.clone(), torch.cross(seen, y, dim=0), seen.conj_physical()]
        seen.mul_(y)
        torch.add(y[0], 1, out=seen[1])
        return read, x

    assert_same_as_cpu(
        use, torch.randn(3, 3, dtype=torch.complex64), torch.randn(3, 3, dtype=torch.complex64)
    )


IMAGE_OPERATORS = {
    "pointwise": lambda x: x.relu() * 2 + x.mean((2, 3), keepdim=True),
    "decomposed": lambda x: torch.special.ndtr(x).mvlgamma(1),
    "conv2d": lambda x: F.conv2d(x, x.new_ones(6, 4, 3, 3) / 8),
    "conv_transpose2d": lambda x: F.conv_transpose2d(x, x.new_ones(4, 2, 2, 2), stride=2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "group_norm": lambda x: torch.native_group_norm(x, None, None, 2, 4, 48, 2, 1e-5)[0],
    "max_pool2d": lambda x: F.max_pool2d(x, 2),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, (3, 4)),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, (5, 9), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (3, 4), mode="bicubic", antialias=True),
    "constant_pad": lambda x: F.pad(x, (1, 2, 0, 1)),
    "reflection_pad": lambda x: F.pad(x, (1, 2, 0, 1), mode="reflect"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "prelu": lambda x: F.prelu(x, x.new_full((4,), 0.25)),
    "cat": lambda x: torch.cat([x, x], 1),
    "roll": lambda x: x.roll(1, 2),
    "flip": lambda x: x.flip(3),
    "softmax": lambda x: x.softmax(1),
    "cast": lambda x: x.double(),
}


@pytest.mark.parametrize("name", IMAGE_OPERATORS)
def test_channels_last_gives_the_cpus_values_strides_and_gradients(name):
    def run(x):
        y = IMAGE_OPERATORS[name](x.requires_grad_())
        return y, y.stride(), torch.autograd.grad(y, x, y.detach().sin())

    assert_same_as_cpu(run, torch.randn(2, 4, 6, 8).contiguous(memory_format=torch.channels_last))


MASK = torch.tensor([[True, False, True], [False, False, True]])


def test_a_mask_on_the_cpu_indexes_without_a_fallback():
    assert_same_as_cpu(lambda x: (x[MASK], x[:, MASK[0]], x[[0, 1], MASK[0]]), torch.randn(2, 3, 4))


def test_a_mask_on_the_device_needs_no_fallback(device):
    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(x.to(device)[MASK.to(device)].cpu(), x[MASK])
    assert met.executed_fallback_ops() == []


@pytest.mark.parametrize("shape", [(), (4,), (3, 4), (3, 1)])
@pytest.mark.parametrize("accumulate", [False, True])
def test_writing_through_a_mask_needs_no_fallback(shape, accumulate):
    def write(x, mask, values):
        return x.index_put([mask], values, accumulate)

    assert_same_as_cpu(write, torch.randn(2, 3, 4), MASK, torch.randn(shape))


@pytest.mark.compiled
def test_changing_numbers_compile_once(device):
    x = to_device(torch.randn(4))
    for step in range(4, 8):
        (F.softshrink(x * step, step / 8).clamp(-step, step).nan_to_num(step) + x.abs() ** step).cpu()
    assert compiles() == 1


@pytest.mark.compiled
def test_subnormals_survive_copies_and_are_flushed_by_arithmetic(device):
    x = torch.tensor([1e-40, 1e-37])
    assert torch.equal(x.to(device).flip(0).cpu(), x.flip(0))
    assert (x.to(device) * 2).tolist() == [0, (x[1] * 2).item()]


def test_the_infinity_norm_of_a_long_vector_keeps_nan():
    x = torch.randn(4, 5000)
    x[1, 77] = math.nan
    assert_same_as_cpu(lambda x: (torch.linalg.vector_norm(x, math.inf, dim=1), x.amax(1), x.topk(3)[0]), x)


def test_the_backends_own_convolution_has_gradients(device):
    def gradients(convolve, *tensors):
        y = convolve(*(tensor.requires_grad_() for tensor in tensors), [2], [1], [1], False, [0], 1)
        return to_cpu(torch.autograd.grad(y.square().sum(), tensors))

    tensors = torch.randn(2, 3, 8), torch.randn(4, 3, 3), torch.randn(4)
    actual = gradients(torch.ops.aten.convolution_overrideable, *to_device(tensors))
    torch.testing.assert_close(actual, gradients(torch.convolution, *tensors))


@pytest.mark.compiled
def test_comparisons_that_the_compiler_folds_keep_their_sign():
    assert_same_as_cpu(lambda x: [x.tril(-1), x.triu(-1)], torch.ones(2, 1, 1))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, torch.float32, None])
@pytest.mark.parametrize(
    "ends",
    [(0, 3, 1), (1 + 1j, 4 + 7j, 1 + 2j), (0, -3j, -0.7j), (1 + 0j, 4, 1), (2j, 2j, 1j), (0, 3 + 1j, 1 + 1j)],
)
def test_arange_takes_the_complex_numbers_that_the_cpu_takes(ends, dtype, device):
    try:
        expected = torch.arange(*ends, dtype=dtype)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            torch.arange(*ends, dtype=dtype, device=device)
    else:
        torch.testing.assert_close(torch.arange(*ends, dtype=dtype, device=device).cpu(), expected)
