"""A mistake raises an exception that names it, and harms nothing else."""

import re

import pytest
import torch
from support import run_python

import torch_xla
import torch_xla.core.xla_model as xm


def ones(*shape, **options):
    return torch.ones(shape, **{"device": "xla"} | options)


MISTAKES = {
    "broadcast": (
        lambda: ones(2) + ones(3),
        RuntimeError,
        "size of tensor a (2) must match the size of tensor b (3)",
    ),
    "product": (lambda: ones(2, 3) @ ones(4, 5), RuntimeError, "shapes cannot be multiplied (2x3 and 4x5)"),
    "dtypes": (lambda: ones(2, 2) @ ones(2, 2, dtype=torch.float64), RuntimeError, "float32 and float64"),
    "channels": (
        lambda: torch.conv2d(ones(1, 2, 5, 5), ones(1, 3, 3, 3)),
        RuntimeError,
        "to have 3 channels",
    ),
    "in place": (lambda: ones(1).add_(ones(3)), RuntimeError, "doesn't match the broadcast shape"),
    "dimension": (lambda: ones(2).sum(3), IndexError, "Dimension out of range"),
    "cpu operand": (lambda: ones(2) + torch.ones(2), RuntimeError, "two devices, xla:0 and cpu"),
    "cpu destination": (lambda: torch.ones(2).add_(ones(2)), RuntimeError, "two devices, xla:0 and cpu"),
    "other device": (lambda: ones(2) + ones(2, device="xla:1"), RuntimeError, "two devices, xla:0 and xla:1"),
    "fallback devices": (lambda: torch.linalg.solve(ones(2, 2), torch.ones(2)), RuntimeError, "device"),
    "device index": (lambda: torch_xla.device(2), IndexError, "xla:2 is out of range: this process has 2"),
    "negative index": (lambda: torch_xla.device(-1), IndexError, "xla:-1 is out of range"),
    "tensor's index": (lambda: torch.ones(2).to("xla:7"), IndexError, "xla:7 is out of range"),
    "not xla": (lambda: xm.get_rng_state("cpu"), ValueError, "expected an xla device"),
    "too large": (lambda: (ones(2**20, 2**20) + 1).cpu(), RuntimeError, "memory"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_and_other_tensors_keep_their_values(name):
    mistake, exception, words = MISTAKES[name]
    updated = torch.tensor([1.0, 2.0]).to("xla")
    updated += 1
    pending = updated * 2
    with pytest.raises(exception, match=re.escape(words)):
        mistake()
    assert (updated.tolist(), pending.tolist()) == ([2, 3], [4, 6])


def test_only_what_depends_on_failed_work_is_lost():
    innocent = ones(2) + 1
    huge = ones(2**20, 2**20)
    dependent = huge[0, :2] + innocent
    with pytest.raises(torch.OutOfMemoryError, match=r"of shape \[1048576, 1048576\]"):
        torch_xla.sync()
    assert innocent.tolist() == [2, 2]
    with pytest.raises(torch.OutOfMemoryError, match="lost to an earlier error"):
        dependent.cpu()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"PJRT_DEVICE": "ABACUS"}, "PJRT_DEVICE is 'ABACUS', which is not a known device type"),
        ({"PJRT_LIBRARY_PATH": "/no/such/plugin.so"}, "cannot load the PJRT plugin /no/such/plugin.so"),
        ({"PJRT_LIBRARY_PATH": "libm.so.6"}, "libm.so.6 is not a PJRT plugin"),
        ({"CPU_NUM_DEVICES": "many"}, "CPU_NUM_DEVICES"),
    ],
)
def test_a_bad_setting_is_named_and_can_be_corrected(settings, words):
    done = run_python(
        f"""
        import os, torch, torch_xla
        for use in (torch_xla.device, lambda: torch.ones(1, device="xla")):
            try:
                use()
            except (RuntimeError, ValueError) as error:
                print(error)
        del os.environ[{next(iter(settings))!r}]
        assert torch.ones(1, device="xla").item() == 1
        """,
        **settings,
    )
    assert done.stdout.count(words) == 2


def test_a_missing_plugin_says_what_to_install():
    done = run_python("""
        import sys
        sys.modules["xla_plugins"] = None
        import torch_xla
        try:
            torch_xla.device()
        except RuntimeError as error:
            print(error)
    """)
    assert "not installed; run: pip install xla-cpu-pjrt" in done.stdout


def test_another_torch_version_is_refused_at_import():
    done = run_python("""
        import torch
        torch.__version__ = "2.5.1"
        try:
            import torch_xla
        except ImportError as error:
            print(error)
    """)
    assert "but torch 2.5.1 is installed: install Lazuli" in done.stdout
