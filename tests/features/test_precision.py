"""XLA_USE_BF16 and its kin, and the precision of matmuls."""

import re

import pytest
import torch
from support import compiles

import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm
from torch_xla import _XLAC

MODES = [
    ("XLA_USE_BF16", torch.bfloat16, torch.bfloat16),
    ("XLA_DOWNCAST_BF16", torch.bfloat16, torch.float32),
    ("XLA_USE_F16", torch.float16, torch.float16),
]


@pytest.fixture
def set_variable(device, monkeypatch):
    """The runtime has started, as it has when Accelerate sets these."""
    yield monkeypatch.setenv
    monkeypatch.undo()
    torch.empty(0, device=device)


@pytest.mark.parametrize(("variable", "for_float32", "for_float64"), MODES)
def test_floats_are_rounded_and_stored_narrow_but_report_their_dtype(
    device, set_variable, variable, for_float32, for_float64
):
    set_variable(variable, "1")
    for dtype, stored in (torch.float32, for_float32), (torch.float64, for_float64):
        x = torch.randn(100, dtype=dtype)
        before = torch.xla.memory_allocated()
        actual = x.to(device) * 3 + 1
        actual[::2] *= 5
        expected = x.to(stored) * 3 + 1
        expected[::2] *= 5
        assert actual.dtype == dtype
        torch.testing.assert_close(
            actual.cpu(), expected.to(dtype), rtol=0, atol=0 if stored.itemsize == 2 else 1e-5
        )
        torch.xla.synchronize()
        assert torch.xla.memory_allocated() - before == expected.nbytes
        del actual


@pytest.mark.parametrize(("variable", "for_float32", "for_float64"), MODES)
def test_finite_values_saturate_where_they_are_narrowed(
    device, set_variable, variable, for_float32, for_float64
):
    set_variable(variable, "1")
    for dtype, stored in (torch.float32, for_float32), (torch.float64, for_float64):
        lowest, limit = torch.finfo(dtype).min, torch.finfo(stored).max
        values = torch.tensor([lowest, -lowest, -torch.inf, torch.inf, torch.nan, 2], dtype=dtype)
        expected = torch.tensor([-limit, limit, -torch.inf, torch.inf, torch.nan, 2], dtype=dtype)
        in_part = torch.zeros(7, dtype=dtype, device=device)
        in_part[1:] = values
        one = torch.ones((), dtype=dtype, device=device)
        ways = {
            "upload": values.to(device),
            "upload of a part": in_part[1:],
            "fill": torch.stack([torch.full_like(one, value) for value in values.tolist()]),
            "scalar": torch.stack([one.masked_fill(one > 0, value) for value in values.tolist()]),
            "computation": torch.stack([one * value for value in values.tolist()]),
        }
        torch.testing.assert_close(
            ways, dict.fromkeys(ways, expected), rtol=0, atol=0, equal_nan=True, check_device=False
        )
        masked = torch.randn(4, dtype=dtype).to(device).masked_fill(one > 0, lowest)
        assert masked.softmax(0).tolist() == [0.25] * 4


def test_a_value_that_the_tensors_own_dtype_cannot_hold_is_still_infinite(device, set_variable):
    set_variable("XLA_USE_BF16", "1")
    assert torch.tensor(1e300, dtype=torch.float64).to(device, torch.float32).item() == torch.inf
    assert torch.full((), 1e30, device=device).square().item() == torch.inf


def test_other_dtypes_and_earlier_tensors_keep_their_bits(device, set_variable):
    earlier = torch.tensor(1 + 2**-20, device=device)
    set_variable("XLA_USE_BF16", "true")
    assert (torch.tensor(2**20, device=device) + 1).item() == 2**20 + 1
    assert torch.full((), 1 + 2**-20, device=device).item() == 1
    assert earlier.item() == 1 + 2**-20


@pytest.mark.compiled
def test_a_model_trains_in_bfloat16_with_one_program(device, set_variable):
    set_variable("XLA_USE_BF16", "1")
    weight = torch.zeros(3).to(device).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.25)
    for _ in range(3):
        (weight - 1).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
    assert (weight.tolist(), compiles()) == ([0.875] * 3, 1)


def test_a_bad_value_is_refused(device, set_variable):
    set_variable("XLA_USE_F16", "half")
    with pytest.raises(ValueError, match="XLA_USE_F16 must be true or false"):
        torch.ones(1, device=device)


@pytest.fixture
def own_precision():
    yield
    _XLAC.set_matmul_precision(None)
    torch.set_float32_matmul_precision("highest")


def precisions(*tensors):
    return re.findall(r"precision_config = \[#stablehlo<precision (\w+)>", xm.get_stablehlo(tensors))


def test_each_matmul_keeps_pytorchs_precision_from_when_it_was_called(device, own_precision):
    x = result = torch.ones(3, 3).to(device)
    for setting, ours in ("high", "high"), ("medium", "default"), ("highest", "highest"):
        torch.set_float32_matmul_precision(setting)
        assert torch_xla.backends.get_mat_mul_precision() == ours
        result = result @ x
    assert precisions(result) == ["HIGH", "DEFAULT", "HIGHEST"]


@pytest.mark.parametrize(("name", "value"), [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_pytorchs_other_ways_to_allow_tf32_count_too(device, own_precision, name, value):
    setattr(torch.backends.cuda.matmul, name, value)
    x = torch.ones(1, 3, 3).to(device)
    assert precisions(x @ x, torch.conv1d(x, x)) == ["HIGH", "HIGH"]


def test_our_own_setting_outranks_pytorchs(device, own_precision):
    torch_xla.backends.set_mat_mul_precision("highest")
    torch.set_float32_matmul_precision("medium")
    x = torch.ones(3, 3).to(device)
    assert (precisions(x @ x), torch_xla.backends.get_mat_mul_precision()) == (["HIGHEST"], "highest")


@pytest.mark.compiled
def test_each_precision_of_matmuls_is_its_own_program(device, own_precision):
    assert torch_xla.backends.get_mat_mul_precision() == "highest"
    x = torch.ones(7, 7).to(device)
    for count, precision in enumerate(["default", "high", "highest"], 1):
        torch_xla.backends.set_mat_mul_precision(precision)
        assert torch_xla.backends.get_mat_mul_precision() == precision
        assert ((x @ x).tolist(), compiles()) == ([[7] * 7] * 7, count)
    with pytest.raises(ValueError, match="one of default, high, highest"):
        torch_xla.backends.set_mat_mul_precision("low")
