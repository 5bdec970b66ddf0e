"""Triton's kernels, in a process of their own: Triton reads TRITON_INTERPRET when it is imported."""

import absent_gpu
import pytest
import torch
import triton
import triton.language as tl

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla import _XLAC
from torch_xla.experimental.triton import triton_call


@triton.jit
def scale_and_add(x, y, result, count, factor, flips, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_inside = at < count
    total = tl.load(x + at, mask=is_inside) * factor + tl.load(y + at, mask=is_inside)
    tl.store(result + at, tl.where(flips, -total, total), mask=is_inside)


@triton.jit
def product_and_sums(a, b, product, sums, K: tl.constexpr):
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 32):
        inner = start + tl.arange(0, 32)
        total += tl.dot(tl.load(a + rows[:, None] * K + inner), tl.load(b + inner[:, None] * 64 + columns))
    tl.store(product + rows[:, None] * 64 + columns, total)
    tl.store(sums + rows, tl.sum(total, 1))


def add(x, y, factor=-0.75, **options):
    options = {"grid": lambda given: [triton.cdiv(given["count"], given["BLOCK"])], "BLOCK": 128} | options
    payload = triton_call(x, y, x, x.numel(), factor, True, kernel=scale_and_add, **options)
    return _XLAC._xla_gpu_custom_call([x, y], payload, [x.shape], [x.dtype])[0]


def multiply(a, b):
    result = torch.empty(0)
    payload = triton_call(
        a, b, result, result, kernel=product_and_sums, grid=len(a) // 64, K=a.shape[1], num_warps=8
    )
    return _XLAC._xla_gpu_custom_call([a, b], payload, [(len(a), 64), (len(a),)], [torch.float32] * 2)


def operands():
    return torch.randn(25, 40).T, torch.randn(40, 25), torch.randn(128, 96).half(), torch.randn(96, 64).half()


def interpret():
    x, y, a, b = operands()
    torch.testing.assert_close(add(x.to("xla"), y.to("xla")).cpu(), 0.75 * x - y)
    product, sums = multiply(a.to("xla"), b.to("xla"))
    torch.testing.assert_close(product.cpu(), a.float() @ b.float())
    torch.testing.assert_close(sums.cpu(), product.cpu().sum(1), atol=1e-4, rtol=0)
    assert sorted(met.executed_fallback_ops()) == ["triton::product_and_sums", "triton::scale_and_add"]


def compile_for_h100():
    x, y, a, b = (each.contiguous().to("xla") for each in operands())
    with absent_gpu.cuda_compiler_installed():
        plan = torch_xla.plan(lambda: (add(x, y), multiply(a, b)))
    assert (plan.kernels, met.counter_value("TritonTrace")) == (2, 2) and met.executed_fallback_ops() == []

    position = _XLAC.tape_position()
    for error, message, call in [
        (NotImplementedError, "set TRITON_INTERPRET=1", lambda: add(x, y)),
        (ValueError, "the grid must be", lambda: add(x, y, grid=(0,))),
        (ValueError, "num_warps must be a power of 2", lambda: add(x, y, num_warps=3)),
        (TypeError, "unexpected keyword argument 'WIDTH'", lambda: add(x, y, WIDTH=3)),
        (TypeError, "straight from triton.jit", lambda: triton_call(x, kernel=abs, grid=1)),
        (
            TypeError,
            "must come from triton_call",
            lambda: _XLAC._xla_gpu_custom_call([x], b"", [[1]], [x.dtype]),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert _XLAC.tape_position() == position
