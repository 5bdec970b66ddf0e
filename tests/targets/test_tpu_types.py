"""No operator gives a TPU a 64-bit type that it lacks, unless the caller's own tensors are float64."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import stand_in
import torch
from operators import exceptions
from operators.opinfo import accepted_by_cpu, calls_of, cases, entries_for, on_device, tensors_in
from support import environment, run_python
from targets.programs import lines_with, operand_dtypes, program

WIDE = torch.float64, torch.complex128
# Their decomposition asks the device that is running, so they are tested on the stand-in.
LOGSPACE, LINSPACE = ({name, f"{name}.tensor_overload"} for name in ("logspace", "linspace"))
ASK_THE_DEVICE = {torch.float32: LOGSPACE, torch.int64: LOGSPACE | LINSPACE}
MAKE_FLOAT64_TENSORS = {"quantile", "nanquantile"} if torch.__version__ >= "2.14" else set()


def entries(dtype):
    check = str(dtype).removeprefix("torch.")
    return [
        entry
        for entry in entries_for(dtype)
        if entry.full_name not in exceptions.FALLBACKS | ASK_THE_DEVICE[dtype]
        and not exceptions.reason(check, entry.full_name)
    ]


@pytest.mark.parametrize(
    ("dtype", "entry"),
    [
        pytest.param(dtype, *case.values, id=f"{dtype}-{case.id}", marks=case.marks)
        for dtype in (torch.float32, torch.int64)
        for case in cases(f"tpu {dtype}", entries(dtype), quick_share=0.05)
    ],
)
def test_operators(dtype, entry, request):
    if entry.full_name in MAKE_FLOAT64_TENSORS:
        reason = "PyTorch computes the ranks in float64, and narrower ones would select other elements"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    for call in accepted_by_cpu(lambda call: call(entry), calls_of(entry, dtype)):
        with warnings.catch_warnings(action="ignore"):
            results = [x for x in tensors_in(on_device(entry, call)(entry)) if x.is_xla]
        text = program("tpu", results)
        if not any(x.dtype in WIDE for x in [*call.tensors(), *results]):
            assert lines_with(text, "f64>") == [], call
        for operation in "dot_general", "convolution", "reduce_window":
            assert not any(dtypes & {"i64", "ui64"} for dtypes in operand_dtypes(text, operation)), call


def test_sequences_on_a_device_without_float64():
    run_python(
        """
        import torch, torch_xla, torch_xla.debug.metrics as met
        for dtype, fallbacks in (torch.float32, []), (torch.int64, ["aten::linspace", "aten::logspace"]):
            for function in torch.linspace, torch.logspace:
                found = function(0, 3, 4, dtype=dtype, device="xla")
                torch.testing.assert_close(found.cpu(), function(0, 3, 4, dtype=dtype))
            assert sorted(met.executed_fallback_ops()) == fallbacks
        """,
        **stand_in.settings(platform_name="tpu"),
    )


@pytest.mark.slow
def test_the_forms_that_only_a_tpu_gets_are_exact():
    tests = Path(__file__).parent.parent / "operators" / "test_integer_windows.py"
    settings = environment(TEST_DEVICE="VENDOR", **stand_in.settings(platform_name="tpu"))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", tests], env=settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_the_check_sees_what_another_target_is_given():
    x = torch.ones(3, 3, dtype=torch.int64).to("xla")
    text = program("generic", [x @ x, x.cumprod(0)])
    assert operand_dtypes(text, "dot_general") == operand_dtypes(text, "reduce_window") == [{"i64"}]
