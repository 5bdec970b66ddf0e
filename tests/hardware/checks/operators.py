"""The operators that models spend their time in, and their gradients, in float32 and bfloat16."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from hardware.checks.comparing import assert_accurate, each_device
from hardware.results import Result, Verdict

# That of float32 is below the error of a matmul in TF32, and that of bfloat16 is two of its roundings.
FLOORS = {torch.float32: 1e-4, torch.bfloat16: 2**-7}


class Case(NamedTuple):
    function: Callable[..., object]
    inputs: tuple[Tensor, ...]


def case(function: Callable[..., object], *inputs: Tensor | tuple[int, ...]) -> Case:
    """A shape stands for normal numbers."""
    return Case(function, tuple(each if isinstance(each, Tensor) else torch.randn(each) for each in inputs))


def distinct(*shape: int) -> Tensor:
    """Even in bfloat16, since it is not defined which of two equals is chosen."""
    assert math.prod(shape) <= 512
    return (torch.randperm(math.prod(shape)) - 256.0).reshape(shape)


def matmuls() -> dict[str, Case]:
    return {
        "linear": case(functional.linear, (4, 33, 256), (96, 256), (96,)),
        "transposed": case(lambda a, b: a.t() @ b.t(), (130, 70), (50, 130)),
        "batched": case(
            lambda c, a, b: c.baddbmm(a, b, beta=0.5, alpha=2), (3, 16, 24), (3, 16, 64), (3, 64, 24)
        ),
        "vector": case(lambda a, v: (a @ v, v @ v), (40, 300), (300,)),
        "einsum": case(lambda a, b: torch.einsum("bhid,jhd->bij", a, b), (2, 4, 9, 16), (11, 4, 16)),
    }


def convolutions() -> dict[str, Case]:
    image = (4, 16, 15, 15)
    return {
        "plain": case(lambda x, w, b: functional.conv2d(x, w, b, padding=1), image, (32, 16, 3, 3), (32,)),
        "strided": case(
            lambda x, w: functional.conv2d(x, w, stride=2, padding=3), (2, 3, 32, 32), (8, 3, 7, 7)
        ),
        "depthwise": case(lambda x, w: functional.conv2d(x, w, dilation=2, groups=16), image, (16, 1, 3, 3)),
        "transposed": case(lambda x, w: functional.conv_transpose2d(x, w, stride=2), image, (16, 8, 4, 4)),
        "1-d": case(lambda x, w: functional.conv1d(x, w, groups=2), (2, 8, 50), (6, 4, 5)),
        "max pooling": case(
            lambda x: functional.max_pool2d(x, 3, 2, 1, return_indices=True), distinct(2, 3, 9, 9)
        ),
        "average pooling": case(lambda x: functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False), image),
        "resizing": case(lambda x: functional.interpolate(x, (20, 9), mode="bilinear"), image),
    }


def attention() -> dict[str, Case]:
    attend, heads, shared = functional.scaled_dot_product_attention, (2, 4, 128, 64), (2, 2, 128, 64)
    seen = torch.rand(2, 1, 37, 50) < 0.7
    return {
        "causal": case(lambda q, k, v: attend(q, k, v, is_causal=True), heads, heads, heads),
        "shared heads": case(lambda q, k, v: attend(q, k, v, enable_gqa=True), heads, shared, shared),
        "masked": case(attend, (2, 3, 37, 24), (2, 3, 50, 24), (2, 3, 50, 24), seen),
    }


def long_attention() -> dict[str, Case]:
    attend, heads, shared = functional.scaled_dot_product_attention, (1, 4, 1100, 64), (1, 2, 1100, 64)
    seen = torch.rand(1100, 1100) < 0.7
    seen[5] = False
    return {
        "causal": case(
            lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True), heads, shared, shared
        ),
        "masked": case(attend, shared, shared, shared, seen),
        "padded": case(attend, shared, shared, shared, torch.arange(1100)[None] < 900),
    }


def normalization() -> dict[str, Case]:
    rows, image, labels = (6, 17, 384), (8, 12, 9, 9), torch.randint(1000, (64,))
    labels[::7] = -100
    return {
        "layer": case(lambda x, w, b: functional.layer_norm(x + 3, (384,), w, b), rows, (384,), (384,)),
        "rms": case(lambda x, w: functional.rms_norm(x, (384,), w, 1e-6), rows, (384,)),
        "batch": case(lambda x, w, b: functional.batch_norm(x, None, None, w, b, True), image, (12,), (12,)),
        "group": case(lambda x, w: functional.group_norm(x, 3, w), image, (12,)),
        "softmax": case(lambda x: (x.softmax(-1), x.log_softmax(1), x.logsumexp(0)), rows),
        "cross entropy": case(functional.cross_entropy, (64, 1000), labels),
        "statistics": case(lambda x: (x.abs().sum(), x.mean((0, 2)), x.var(1), x.norm()), rows),
    }


def elementwise() -> dict[str, Case]:
    shape, whole = (37, 129), torch.randint(-(2**40), 2**40, (100,))
    activations = (
        functional.gelu,
        functional.silu,
        functional.softplus,
        torch.relu,
        torch.tanh,
        torch.sigmoid,
    )
    return {
        "activations": case(lambda x: [function(x) for function in activations], shape),
        "transcendental": case(
            lambda x: (x.exp(), x.erf(), x.sin(), x.log(), x.rsqrt()), torch.rand(shape) + 0.1
        ),
        "with numbers": case(
            lambda x, y: (x * 0.37 + y / 3, x.abs() ** 1.5, x.clamp(-0.5, 0.25)), shape, (129,)
        ),
        "conditions": case(
            lambda x, y: (torch.where(x > y, x, -y), (x < 0).any(1), (x > y).sum()), shape, shape
        ),
        "64-bit integers": case(
            lambda n: (n * 1001 + 7, n // 13, n % 13, n >> 9, n.max(), n.cumsum(0)), whole
        ),
        "integer matmuls": case(lambda n: (n @ n.t(), n[0].cumprod(0)), torch.randint(1, 9, (5, 12))),
    }


def indexing() -> dict[str, Case]:
    def write_through_views(x: Tensor, y: Tensor) -> Tensor:
        x = x.clone()
        x[1:].add_(x[:-1] * 2)
        x.t()[::3] = y
        return x

    table, rows = (50, 32), torch.randint(50, (4, 20))
    return {
        "embedding": case(lambda w, i: functional.embedding(i, w, padding_idx=3), table, rows),
        "gather": case(lambda x, i: (x.t()[:4].gather(1, i), x[i[0], i[1] % 32]), table, rows),
        "index_add": case(lambda x, i, y: x.index_add(0, i.flatten(), y), table, rows, (80, 32)),
        "writes": case(write_through_views, (8, 9), (3, 8)),
        "movement": case(
            lambda x: functional.pad(torch.cat([x.flip(0), x.roll(5, 1)]).tril(), (1, 2)), table
        ),
        "ordering": case(lambda x: (*x.sort(1), *x.topk(3, 0), *x.max(1), x.argmin()), distinct(12, 40)),
        "scan": case(lambda x: x.cumsum(1), table),
    }


FAMILIES = {
    family.__name__: family
    for family in (matmuls, convolutions, attention, long_attention, normalization, elementwise, indexing)
}


def values_and_gradients(
    each: Case, rounding: torch.dtype, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    def moved(x: Tensor) -> Tensor:
        return (x.to(rounding).to(dtype) if x.is_floating_point() else x).to(device, copy=True)

    inputs = [moved(x).requires_grad_(x.is_floating_point()) for x in each.inputs]
    values: list[Tensor] = tree_leaves(each.function(*inputs))
    if not (outputs := [value for value in values if value.requires_grad]):
        return values
    generator = torch.Generator().manual_seed(1)
    weights = [moved(torch.randn(output.shape, generator=generator)) for output in outputs]
    return [*values, *torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], weights)]


def compare(family: str) -> Result:
    torch.manual_seed(0)
    return compare_cases(FAMILIES[family]())


def compare_cases(cases: dict[str, Case]) -> Result:
    cpu = torch.device("cpu")
    faults, worst = [], dict.fromkeys(FLOORS, 0.0)
    for device in each_device():
        for dtype, floor in FLOORS.items():
            # All are recorded before any is read, so that they compile as one program.
            found = {name: values_and_gradients(each, dtype, dtype, device) for name, each in cases.items()}
            for name, each in cases.items():
                on_cpu, exact = (
                    values_and_gradients(each, dtype, wide, cpu) for wide in (dtype, torch.float64)
                )
                for i, tensors in enumerate(zip(found[name], on_cpu, exact, strict=True)):
                    try:
                        error = assert_accurate(
                            f"tensor {i} of '{name}', {dtype} on {device},", tensors, floor
                        )
                        worst[dtype] = max(worst[dtype], error)
                    except AssertionError as fault:
                        faults.append(str(fault))
    if faults:
        return Result(Verdict.FAILED, faults[0], "\n".join(faults))
    return Result(
        summary="relative errors up to {:.0e} in float32, and {:.0e} in bfloat16".format(*worst.values())
    )
