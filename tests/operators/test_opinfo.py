"""Every entry of PyTorch's OpInfo database gives on the device what it gives on the CPU."""

import pytest
import torch
from support import to_cpu
from torch.utils._pytree import tree_map_only

import torch_xla.debug.metrics as met
from operators import exceptions
from operators.opinfo import (
    ENTRIES,
    Call,
    accepted_by_cpu,
    assert_matches_cpu,
    calls_of,
    cases,
    entries_for,
    on_device,
    tensors_in,
)

FLOAT32_ENTRIES = entries_for(torch.float32)
OTHER_DTYPES = ["float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool", "complex64"]


@pytest.mark.parametrize("entry", cases("float32", FLOAT32_ENTRIES, quick_share=0.12))
def test_float32(entry):
    assert_matches_cpu(entry, lambda call: call(entry), calls_of(entry, torch.float32))
    assert bool(met.executed_fallback_ops()) == (entry.full_name in exceptions.FALLBACKS)


def matching(check, entries):
    """The names that the other tests here hold to the CPU's results."""
    return {entry.full_name for entry in entries if not exceptions.reason(check, entry.full_name)}


def test_most_entries_need_no_fallback():
    assert len(matching("float32", FLOAT32_ENTRIES) - exceptions.FALLBACKS) >= 630


@pytest.mark.parametrize("name", OTHER_DTYPES)
def test_few_entries_are_excepted(name):
    entries = entries_for(getattr(torch, name))
    assert len(matching(name, entries)) >= 0.98 * len(entries)


def with_elements_for_positions(entry, call):
    *values, positions = tensors_in(call(entry))
    x, at = call.args[0], exceptions.ANY_OF_EQUALS[entry.name]
    dim = call.args[at] if len(call.args) > at else call.kwargs.get("dim", -1)
    picked = x.gather(dim, positions if positions.dim() == x.dim() else positions.unsqueeze(dim))
    return values, picked, positions.shape


@pytest.mark.parametrize(
    ("dtype", "entry"),
    [
        pytest.param(getattr(torch, name), *case.values, id=f"{name}-{case.id}", marks=case.marks)
        for name in OTHER_DTYPES
        for case in cases(name, entries_for(getattr(torch, name)), quick_share=0.015)
    ],
)
def test_other_dtypes(dtype, entry):
    def run(call):
        if entry.name in exceptions.ANY_OF_EQUALS and not call.kwargs.get("stable"):
            return with_elements_for_positions(entry, call)
        return call(entry)

    assert_matches_cpu(entry, run, calls_of(entry, dtype))


def has_gradients(entry):
    return entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")


def gradients_of(entry):
    def gradients(call):
        inputs = [tensor for tensor in call.tensors() if tensor.requires_grad]
        outputs = [tensor for tensor in tensors_in(call.for_gradient(call(entry))) if tensor.requires_grad]
        if not outputs:
            return []
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(y.shape, generator=generator).to(y.device, y.dtype) for y in outputs]
        grads = torch.autograd.grad(outputs, inputs, weights, allow_unused=True, materialize_grads=True)
        # A gradient's strides are not promised.
        return [grad.to_dense().contiguous() for grad in grads]

    return gradients


@pytest.mark.parametrize(
    "entry", cases("gradients", filter(has_gradients, FLOAT32_ENTRIES), quick_share=0.06)
)
def test_gradients(entry):
    assert_matches_cpu(entry, gradients_of(entry), calls_of(entry, torch.float32, requires_grad=True))


def in_place(entry):
    def run(call):
        assert call(entry.inplace_variant) is call.args[0]
        return call.args[0]

    return run


@pytest.mark.parametrize(
    "entry", cases("in_place", [entry for entry in FLOAT32_ENTRIES if entry.inplace_variant], quick_share=0.1)
)
def test_in_place(entry):
    calls = calls_of(entry, torch.float32)
    accepted = accepted_by_cpu(in_place(entry), calls)
    assert_matches_cpu(entry, in_place(entry), accepted)
    for call in calls:
        if call not in accepted:
            with pytest.raises((RuntimeError, TypeError)):
                in_place(entry)(on_device(entry, call))


def with_out(entry):
    def run(call):
        results = call(entry)
        results = results if isinstance(results, torch.Tensor) else tuple(results)
        to_resize = tree_map_only(torch.Tensor, lambda y: y.new_empty(0), results)
        with_gaps = tree_map_only(torch.Tensor, lambda y: y.new_ones((*y.shape, 2))[..., 1], results)
        for out in (to_resize, with_gaps):
            call(entry, out=out)
        return to_resize, with_gaps

    return run


@pytest.mark.parametrize(
    "entry", cases("out", [entry for entry in FLOAT32_ENTRIES if entry.supports_out], quick_share=0.1)
)
def test_out(entry):
    calls = accepted_by_cpu(with_out(entry), calls_of(entry, torch.float32))
    assert calls
    assert_matches_cpu(entry, with_out(entry), calls)


def raised_by(entry, call):
    try:
        to_cpu(call(entry))
    except Exception as error:
        return type(error)
    return None


def has_error_inputs(entry):
    return entry.error_inputs_func and any(entry.error_inputs("cpu"))


@pytest.mark.parametrize("entry", cases("errors", filter(has_error_inputs, ENTRIES), quick_share=0.15))
def test_error_inputs_raise_the_same_type(entry):
    wrong = []
    for bad in entry.error_inputs("cpu"):
        call = Call(bad.sample_input)
        found, wanted = raised_by(entry, on_device(entry, call)), raised_by(entry, call)
        if found is not wanted:
            wrong.append(f"{call} raises {found}, not {wanted}: {bad.error_regex}")
    assert not wrong, "\n".join(wrong)
