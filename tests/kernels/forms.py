"""The ways to see a kernel on a machine without a TPU."""

import contextlib
import re
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla import _XLAC
from torch_xla._internal.device import platforms
from torch_xla._internal.kernels import choice
from torch_xla._internal.planning import recording

TPU = platforms.Platform("tpu", "TPU v6 lite", 1)
FORMS = ["plain", pytest.param("interpreted", marks=pytest.mark.slow)]


@contextlib.contextmanager
def in_form(form):
    """The interpreted form takes the TPU's way to JAX's kernel, which is then lowered for the running device."""
    with mock.patch.object(choice, "is_for_tpu", lambda tensor: form == "interpreted"):
        met.clear_counters()
        yield
    assert bool(met.counter_value("PallasKernel")) == (form == "interpreted")
    assert met.executed_fallback_ops() == [] and not met.counter_value("PlainKernelForm")


def for_tpu():
    return platforms.imagined(TPU)


def tpu_program(function):
    """The text that a TPU would get for the function. Nothing runs."""
    torch_xla.sync()
    with recording.dry_run("tpu_program", recording.Hardware.of(None, None, _XLAC.is_spmd())), for_tpu():
        results = function()
        _XLAC.flush()
        del results  # Until now they were outputs.
        return "".join(program.lower_for("tpu", TPU.model)[0] for program in _XLAC.dry_programs())


def tpu_kernels(program):
    """The types of each kernel's operands. It must have a body, and take them in row-major order."""
    calls = [line for line in program.splitlines() if "tpu_custom_call" in line]
    for call in calls:
        assert "custom_call_config" in call and "body" in call
        for order in re.findall(r"dense<(\[[\d, ]+\])> : tensor<\d+xindex>", call):
            assert order == str(list(reversed(range(order.count(",") + 1))))
    return [re.findall(r"tensor<(\w+)>", call.rpartition("} : (")[2].partition("->")[0]) for call in calls]


def with_gradients(function, *args, **kwargs):
    """Weights differ by position, so that a gradient in the wrong place shows."""
    leaves = [
        x.requires_grad_()
        for x in tree_leaves((args, kwargs))
        if torch.is_tensor(x) and x.is_floating_point()
    ]
    result = function(*args, **kwargs)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.dtype)
    return result, *torch.autograd.grad(result, leaves, weights.to(result.device))


def assert_near(actual, expected):
    """To a few roundings of the largest element, in the dtype of `actual`."""
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        roundings = 32 if got.dtype == torch.float32 else 2
        bound = roundings * torch.finfo(got.dtype).eps * wanted.abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(got.detach().cpu().to(wanted.dtype), wanted.detach(), atol=bound, rtol=0)


def collectives(function):
    """The kinds in the function's partitioned program, but for the few words that say whether an index was bad."""
    found = torch_xla.plan(function, target=None).collectives
    return {kind for kind, (_, result_bytes) in found.items() if result_bytes > 128}
