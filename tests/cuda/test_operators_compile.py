"""XLA's CUDA compiler accepts every lowering. A compile is costly, so a program has many."""

import functools
import random

import pytest
import rotation
import torch
from operators import exceptions
from operators.opinfo import calls_of, entries_for, on_device, tensors_in
from operators.test_opinfo import OTHER_DTYPES, gradients_of, has_gradients
from torch.nn import functional

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla import _XLAC
from torch_xla.experimental.custom_kernel import gmm

aten = torch.ops.aten

ENTRIES_IN_A_PROGRAM = 40


def samples(entry, dtype):
    """Functions that each record one. Floats have their gradients too."""
    is_usual = dtype == torch.float32
    for call in calls_of(entry, dtype, limit=2 if is_usual else 1):
        yield lambda call=call: on_device(entry, call)(entry)
    if has_gradients(entry) and dtype in (torch.float32, torch.bfloat16):
        for call in calls_of(entry, dtype, requires_grad=True, limit=2 if is_usual else 1):
            yield lambda call=call: gradients_of(entry)(on_device(entry, call))


def can_be_recorded(sample):
    """Not if it reads a value, or has a dtype that the device lacks."""
    _XLAC.forbid_flush("the sample is only recorded")
    try:
        sample()
    except (RuntimeError, TypeError):
        return False
    finally:
        _XLAC.forbid_flush(None)
    return True


def batches(dtype):
    entries = [entry for entry in entries_for(dtype) if entry.full_name not in exceptions.FALLBACKS]
    random.Random(0).shuffle(entries)
    # Each of these has many loops to compile, and the first batch is to be quick.
    entries.sort(key=lambda entry: entry.name.startswith(("svd_lowrank", "pca_lowrank", "linalg.pinv")))
    return [entries[at : at + ENTRIES_IN_A_PROGRAM] for at in range(0, len(entries), ENTRIES_IN_A_PROGRAM)]


def batch_cases():
    for name in ["float32", *OTHER_DTYPES]:
        all_batches = batches(getattr(torch, name))
        due = rotation.share_that_is_due(len(all_batches)) - 1
        for number, entries in enumerate(all_batches):
            marks = [] if (name, number) == ("float32", due) else [pytest.mark.slow]
            yield pytest.param(getattr(torch, name), entries, id=f"{name}-{number}", marks=marks)


def assert_compiles(named_samples):
    def step(chosen):
        return [tensors_in(sample()) for _, sample in chosen]

    try:
        plan = torch_xla.plan(step, named_samples)
    except RuntimeError as error:
        # Narrows it down to one sample.
        if half := len(named_samples) // 2:
            assert_compiles(named_samples[:half])
            assert_compiles(named_samples[half:])
        error.add_note(f"for {', '.join(name for name, _ in named_samples)}")
        raise
    return plan


@pytest.mark.parametrize(("dtype", "entries"), list(batch_cases()))
def test_opinfo_entries_compile(dtype, entries):
    named = [(entry.full_name, sample) for entry in entries for sample in samples(entry, dtype)]
    assert assert_compiles([each for each in named if can_be_recorded(each[1])]).kernels > 0


def data(*shape, dtype):
    return (torch.rand(shape) + 1).to("xla", dtype)


def with_gradients(function, *shapes):
    def sample(dtype):
        inputs = [data(*shape, dtype=dtype).requires_grad_() for shape in shapes]
        result = tensors_in(function(*inputs))[0]
        return result, torch.autograd.grad(result, inputs, data(*result.shape, dtype=dtype))

    return sample


def of_integers(function):
    return lambda dtype: function(*(data(5, dtype=torch.int64) for _ in range(2)))


def one_update(optimizer_class, dtype):
    weight = data(5, 3, dtype=dtype).requires_grad_()
    weight.grad = data(5, 3, dtype=dtype)
    optimizer = optimizer_class([weight], fused=True)
    optimizer.step()
    return weight, optimizer.state[weight]


def loss_scaling(dtype):
    gradient, found, scale = (data(*shape, dtype=torch.float32) for shape in ([4], [1], [1]))
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, scale)
    return gradient, torch._amp_update_scale_(scale, data(1, dtype=torch.int32), found, 2, 0.5, 10)


def fractional_pooling_gradient(rank, dtype):
    function, small = getattr(aten, f"fractional_max_pool{rank}d_backward"), (1, 2, *[2] * rank)
    grad, x = data(*small, dtype=dtype), data(1, 2, *[5] * rank, dtype=dtype)
    return function(grad, x, [2] * rank, [2] * rank, data(*small, dtype=torch.int64))


def overrideable_convolution(dtype):
    x, weight = data(2, 4, 6, 6, dtype=dtype), data(4, 4, 3, 3, dtype=dtype)
    geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    y = aten.convolution_overrideable(x, weight, None, *geometry)
    return aten.convolution_backward_overrideable(y, x, weight, *geometry, [True] * 3)


def adaptive_pooling(dtype):
    x = data(1, 2, 5, 5, 5, dtype=dtype)
    pooled = aten.adaptive_avg_pool3d.out(x, [2, 3, 2], out=x.new_empty(0))
    gradient = aten.adaptive_avg_pool3d_backward.grad_input(pooled, x, grad_input=x.new_empty(0))
    return gradient, aten.adaptive_avg_pool2d.out(x[0], [2, 3], out=x.new_empty(0))


def embeddings(dtype):
    table, indices = data(4, 3, dtype=dtype), data(5, dtype=torch.int64)
    bags = aten._embedding_bag_forward_only(table, indices, torch.tensor([0, 2], device="xla"))
    return bags, aten.embedding_renorm(table, indices, 1, 2)


def second_derivative_of_attention(dtype):
    x = data(*HEADS, dtype=dtype).requires_grad_()
    result = torch.ops.lazuli.attention(x, x, x, dropout_p=0.5)[0]
    return torch.autograd.grad(torch.autograd.grad(result.sum(), x, create_graph=True)[0].sum(), x)


def scaled_matmul(dtype):
    x, scale = data(32, 64, dtype=torch.float8_e4m3fn), data(1, dtype=torch.float32)
    return torch._scaled_mm(x, x.mT, scale, scale, out_dtype=dtype)


def grouped_matmul(x, matrices):
    return gmm(x, matrices, data(len(matrices), dtype=torch.int32))


def recurrent(kind, dtype):
    layer = kind(4, 4).to("xla", dtype)
    return with_gradients(layer, (5, 2, 4))(dtype)


IMAGE, VOLUME, HEADS = (1, 2, 5, 5), (1, 2, 4, 4, 4), (2, 2, 16, 64)

# What the samples of float32 above do not reach.
OTHERS = {
    **{
        name: of_integers(getattr(aten, name))
        for name in (
            *("__ilshift__", "__irshift__", "__lshift__", "__rshift__", "gcd", "lcm"),
            *("bitwise_left_shift", "bitwise_right_shift", "bitwise_xor"),
        )
    },
    **{
        name: with_gradients(lambda x, name=name: getattr(aten, name)(x, [3, 7], False), IMAGE)
        for name in ("_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")
        if hasattr(aten, name)
    },
    **{
        f"{mode} padding": with_gradients(lambda x, mode=mode: functional.pad(x, [1, 2] * 3, mode), VOLUME)
        for mode in ("reflect", "replicate")
    },
    **{
        name: functools.partial(one_update, getattr(torch.optim, name))
        for name in ("Adagrad", "Adam", "AdamW", "SGD")
    },
    **{f"fractional {rank}d": functools.partial(fractional_pooling_gradient, rank) for rank in (2, 3)},
    **{name: functools.partial(recurrent, getattr(torch.nn, name)) for name in ("RNN", "GRU", "LSTM")},
    "nearest": with_gradients(lambda x: functional.interpolate(x, (3, 5, 6)), VOLUME),
    "nearest-exact": with_gradients(lambda x: functional.interpolate(x, (3, 7), mode="nearest-exact"), IMAGE),
    "attention": with_gradients(aten._scaled_dot_product_flash_attention_for_cpu, HEADS, HEADS, HEADS),
    "own attention": with_gradients(torch.ops.lazuli.attention, HEADS, HEADS, HEADS),
    "second derivative of attention": second_derivative_of_attention,
    "scaled matmul": scaled_matmul,
    "grouped matmul": with_gradients(grouped_matmul, (16, 8), (2, 8, 8)),
    "int8 weights": lambda dtype: aten._weight_int8pack_mm(
        data(4, 32, dtype=dtype), data(8, 32, dtype=torch.int8), data(8, dtype=dtype)
    ),
    "int4 weights": lambda dtype: aten._weight_int4pack_mm_for_cpu(
        data(4, 64, dtype=dtype), data(80, 32, dtype=torch.uint8), 32, data(2, 80, 2, dtype=dtype)
    ),
    "weight norm": with_gradients(aten._weight_norm_interface, (4, 3), (4, 1)),
    "dropout": with_gradients(lambda x: aten.native_dropout(x, 0.5, True), IMAGE),
    "dirichlet": lambda dtype: aten._sample_dirichlet(data(4, dtype=dtype)),
    "gamma": lambda dtype: aten._standard_gamma(data(4, dtype=dtype)),
    "poisson": lambda dtype: torch.poisson(data(4, dtype=dtype)),
    "binomial": lambda dtype: torch.binomial(data(4, dtype=dtype) * 9, data(4, dtype=dtype) / 3),
    "randperm": lambda dtype: torch.randperm(7, device="xla"),
    "conjugate": lambda dtype: data(4, dtype=torch.complex64).conj_physical_(),
    "repeat": lambda dtype: torch.repeat_interleave(data(4, dtype=torch.int64), output_size=4),
    "loss scaling": loss_scaling,
    "overrideable convolution": overrideable_convolution,
    "adaptive pooling": adaptive_pooling,
    "embeddings": embeddings,
}
if hasattr(aten, "linalg__powsum"):
    OTHERS["powsum"] = lambda dtype: aten.linalg__powsum(data(4, dtype=dtype), 3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_other_operators_compile(dtype):
    assert (
        assert_compiles([(name, functools.partial(make, dtype)) for name, make in OTHERS.items()]).kernels > 0
    )


@pytest.mark.slow
def test_the_samples_reach_every_lowering():
    def operator(overload):
        name = overload.partition("::")[2].partition(".")[0]
        return name if name.endswith("__") else name.removesuffix("_")

    missing = set(map(operator, _XLAC.lowered_overloads()))
    of_opinfo = (
        each for batch in batches(torch.float32) for entry in batch for each in samples(entry, torch.float32)
    )
    for sample in [*of_opinfo, *(functools.partial(make, torch.float32) for make in OTHERS.values())]:
        met.clear_counters()
        if can_be_recorded(sample):
            missing -= {operator(name) for name in met.counter_names() if name.startswith("xla::")}
    assert not missing, "add samples of these to OTHERS"
