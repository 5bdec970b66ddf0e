"""Runs the samples of PyTorch's OpInfo database on the CPU and on the device, and compares the two."""

import copy
import dataclasses
import itertools
import os
import random
import sys
import warnings

import pytest
import rotation
import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal import common_device_type, common_methods_invocations, common_utils
from torch.utils._pytree import tree_leaves, tree_map

import torch_xla
from operators import exceptions

# More finds more: OPINFO_SAMPLES=1000 takes them all.
SAMPLES_PER_ENTRY = int(os.environ.get("OPINFO_SAMPLES", "3"))

# The database hides its entries' use of random numbers, which `on_cpu` has to see.
for module in list(sys.modules.values()):
    if module.__name__.startswith("torch.testing._internal") and "wrapper_set_seed" in vars(module):
        module.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)

# For each entry it would search the stack for a unittest case, which takes longer than the entry's test.
common_utils.extract_test_fn = lambda: None

ENTRIES = [
    entry
    for entry in common_methods_invocations.op_db
    if entry.supported_dtypes("cpu") and entry.full_name not in exceptions.NOT_DENSE | exceptions.CUDA_ONLY
]


def entries_for(dtype):
    return [entry for entry in ENTRIES if entry.supports_dtype(dtype, "cpu")]


def cases(check, entries, quick_share):
    """Parameters for pytest. A share that the commit chooses is quick, and the listed exceptions must fail."""
    parameters = []
    for entry in entries:
        marks = [] if rotation.is_due(f"{check} {entry.full_name}", quick_share) else [pytest.mark.slow]
        if reason := exceptions.reason(check, entry.full_name):
            marks.append(pytest.mark.xfail(reason=reason, strict=True))
        parameters.append(pytest.param(entry, id=entry.full_name, marks=marks))
    return parameters


class Call:
    """The arguments of one sample."""

    def __init__(self, sample):
        self.args, self.kwargs = (sample.input, *sample.args), dict(sample.kwargs)
        self.broadcasts_input = sample.broadcasts_input
        self.for_gradient = sample.output_process_fn_grad
        # By default, linear_cross_entropy accumulates 16-bit floats in another way on the CPU than elsewhere.
        if getattr(self.kwargs.get("options"), "acc_policy", None) == "auto":
            self.kwargs["options"] = dataclasses.replace(self.kwargs["options"], acc_policy="compact")

    def __call__(self, function, **more):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return function(*self.args, **self.kwargs, **more)

    def __repr__(self):
        def brief(x):
            return f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

        return repr(tree_map(brief, (self.args, self.kwargs)))

    def tensors(self):
        return tensors_in((self.args, self.kwargs))

    def map(self, function):
        mapped = copy.copy(self)
        mapped.args, mapped.kwargs = tree_map(
            function, (self.args, self.kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
        )
        return mapped

    def to(self, device):
        """A copy whose tensors have the same strides and offsets, and share memory in the same way."""
        storages, tensors = {}, {}

        def move_tensor(x):
            if x.layout != torch.strided or x.is_meta:
                return x
            key = (x.untyped_storage()._cdata, x.dtype)
            if key not in storages:
                storages[key] = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device, copy=True)
            moved = storages[key].as_strided(x.shape, x.stride(), x.storage_offset())
            moved = moved.conj() if x.is_conj() else moved
            moved = torch._neg_view(moved) if x.is_neg() else moved
            return moved.detach().requires_grad_(x.requires_grad)

        def move(x):
            if isinstance(x, torch.Tensor):
                return tensors.setdefault(id(x), move_tensor(x))
            if isinstance(x, torch.nn.Module):
                return copy.deepcopy(x).to(device)
            return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x

        return self.map(move)

    def in_double_precision(self):
        def widen(x):
            if isinstance(x, torch.Tensor):
                return x.detach().to(doubled(x.dtype)).requires_grad_(x.requires_grad)
            return doubled(x) if isinstance(x, torch.dtype) else x

        return self.map(widen)


def doubled(dtype):
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def tensors_in(data):
    return [leaf for leaf in tree_leaves(data) if isinstance(leaf, torch.Tensor)]


def calls_of(entry, dtype, requires_grad=False, limit=SAMPLES_PER_ENTRY):
    """The first sample, and others drawn with a fixed seed."""
    samples = entry.sample_inputs("cpu", dtype, requires_grad=requires_grad, set_seed=False)
    # Some entries have thousands, which take longer to make than a few take to test.
    samples = list(itertools.islice(samples, 50 * (limit or SAMPLES_PER_ENTRY)))
    if entry.full_name in exceptions.LARGE_SCORES:
        for sample in samples:
            sample.input.detach().div_(16)
    others = random.Random(entry.full_name).sample(samples[1:], len(samples[1:]))
    return [Call(sample) for sample in (samples[:1] + others)[:limit]]


def on_cpu(run, call):
    """The result, and whether it depends on random numbers, which the device draws differently."""
    before = torch.get_rng_state()
    result = run(call.to(torch.device("cpu")))
    return result, not torch.equal(before, torch.get_rng_state())


def accepted_by_cpu(run, calls):
    accepted = []
    for call in calls:
        try:
            run(call.to(torch.device("cpu")))
        except (RuntimeError, TypeError, IndexError):
            continue
        accepted.append(call)
    return accepted


def tolerances(entry, dtype):
    """torch.testing's, unless the entry declares wider ones for the dtype."""
    rtol, atol = default_tolerances(dtype)
    for declared in entry.decorators:
        for decorator in getattr(declared, "decorators", [declared]):
            if isinstance(decorator, common_device_type.toleranceOverride) and dtype in decorator.d:
                rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
            elif isinstance(decorator, common_device_type.precisionOverride):
                atol = max(atol, decorator.d.get(dtype, 0))
    return {"rtol": rtol, "atol": atol}


def is_as_accurate(actual, expected, exact, rtol, atol):
    """Whether the device is, within the tolerance, no further from the float64 result than the CPU is.

    Sums in another order, and 16-bit kernels that round at other points, differ by more than the tolerance
    where terms cancel. The CPU's largest error in the tensor says how much rounding the computation allows.
    """
    if exact.shape != expected.shape or actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    overflows_rightly = actual.isinf() & (actual == exact.to(actual.dtype))
    actual, expected = actual.to(exact.dtype), expected.to(exact.dtype)
    cpu_error = (expected - exact).abs().nan_to_num(nan=0, posinf=0).max().item()
    agrees = overflows_rightly | torch.isclose(actual, expected, rtol, atol, equal_nan=True)
    return bool((agrees | torch.isclose(actual, exact, rtol, atol + cpu_error, equal_nan=True)).all())


def leaves_of(entry, results):
    """Gradients come alone, and are left as they are."""
    leaves = tree_leaves(results)
    places = exceptions.ANY_PHASE.get(entry.full_name, ()) if len(leaves) > 1 else ()
    for first in range(0, len(leaves), len(places) + 1) if places else ():
        count = leaves[first + len(places) - 1].shape[-1]
        for place in places:
            vectors = leaves[first + place]
            are_rows = (entry.full_name, place) == ("linalg.svd", 2)
            leaves[first + place] = (vectors.mT if are_rows else vectors)[..., :count].abs().contiguous()
    return leaves


def assert_same(entry, actual, expected, compare_values, exact_result):
    actual, expected = leaves_of(entry, actual), leaves_of(entry, expected)
    assert len(actual) == len(expected)
    for i, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(wanted, torch.Tensor):
            assert found == wanted or (found != found and wanted != wanted)
            continue
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert found.is_contiguous() or not wanted.is_contiguous(), f"result {i} has strides {found.stride()}"
        found, wanted = found.detach().cpu(), wanted.detach()
        if not compare_values:
            continue
        allowed = tolerances(entry, wanted.dtype)
        try:
            torch.testing.assert_close(found, wanted, equal_nan=True, **allowed)
        except AssertionError:
            is_rounded = doubled(wanted.dtype) != wanted.dtype
            if not (is_rounded and is_as_accurate(found, wanted, exact_result(i), **allowed)):
                raise


def assert_matches_cpu(entry, run, calls):
    """`run` takes a Call. All are recorded before any is read, so that they compile as one program."""
    expected = [on_cpu(run, call) for call in calls]
    actual = [run(on_device(entry, call)) for call in calls]
    for call, found, (wanted, is_random) in zip(calls, actual, expected, strict=True):
        try:
            assert_same(
                entry,
                found,
                wanted,
                compare_values=not is_random and entry.full_name not in exceptions.UNINITIALISED,
                exact_result=lambda i, call=call: leaves_of(entry, run(call.in_double_precision()))[
                    i
                ].detach(),
            )
        except Exception as error:
            error.add_note(f"for {call}")
            raise


def on_device(entry, call):
    moved = call.to(torch_xla.device())
    if entry.name == "tensor_split":  # Takes its indices on the CPU, on any device.
        moved.args = (moved.args[0], *call.args[1:])
    return moved
