"""Installs the wheel that `make wheel` has built. `make test-wheel` names this file."""

import sys

import pytest
import torch

import torch_xla
from installing.environments import ROOT, Environment

MINOR = ".".join(torch.__version__.split(".")[:2])


@pytest.fixture
def wheel():
    pattern = f"torch_xla-{torch_xla.__version__}-cp3{sys.version_info.minor}-*manylinux*.whl"
    return max((ROOT / "dist").glob(pattern), key=lambda path: path.stat().st_mtime)


def test_it_runs_the_demo_and_the_doctor_where_there_is_no_compiler(wheel, tmp_path):
    new = Environment(tmp_path)
    nothing_else = {"PATH": str(new.python.parent)}
    new.install("--only-binary=:all:", wheel, **nothing_else)
    without_torch = new.run("-c", "import torch_xla", **nothing_else)
    assert without_torch.stderr.endswith(f"and none is installed: pip install 'torch=={MINOR}.*'\n")

    new.install(f"torch=={torch.__version__.partition('+')[0]}", **nothing_else)
    demo = new.run("-m", "torch_xla.demo", "--steps", "16", **nothing_else)
    assert demo.returncode == 0 and "fell back to the CPU: none" in demo.stdout, demo.stderr
    doctor = new.run("-m", "torch_xla.doctor", **nothing_else)
    assert doctor.returncode == 0 and str(new.packages / "torch_xla") in doctor.stdout, doctor.stdout


def test_it_leaves_another_pytorch_alone_and_says_what_to_install(wheel, tmp_path):
    new = Environment(tmp_path)
    new.pretend_to_have_torch("2.9.1")
    new.install(wheel)
    assert "torch==2.9.1" in new.pip("freeze").stdout.split()
    assert "but torch 2.9.1 is installed: install Lazuli's wheel" in new.run("-c", "import torch_xla").stderr
