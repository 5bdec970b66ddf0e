"""The doctor's findings on made-up machines: a driver and an `nvidia-smi` of the test's own, and a PCI bus."""

import os
import subprocess
import sys

import pytest
import torch
from support import environment, pretend_to_install

from torch_xla._internal.checkup import packages
from torch_xla._internal.checkup import tpu as tpu_checkup
from torch_xla._internal.plugins import cuda, tpu

H100 = "NVIDIA H100 80GB HBM3, 81559 MiB, 9.0, 580.82.07"


def report(folder, *, driver, smi, device_type):
    source = f'extern "C" int cuDriverGetVersion(int* version) {{ *version = {driver}; return 0; }}'
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
    (folder / "nvidia-smi").chmod(0o755)
    settings = environment(PJRT_DEVICE=device_type, LD_LIBRARY_PATH=str(folder))
    settings["PATH"] = f"{folder}:{os.environ['PATH']}"
    settings["PYTHONPATH"] = f"{folder}:{settings.get('PYTHONPATH', '')}"
    done = subprocess.run(
        [sys.executable, "-m", "torch_xla.doctor"], env=settings, capture_output=True, text=True
    )
    return done.returncode, " ".join(done.stdout.split())


def test_a_driver_and_a_gpu_that_are_too_old_for_the_plugin_are_named(tmp_path):
    pretend_to_install(tmp_path, "jax-cuda13-pjrt", "0.9.0", "jax_plugins/xla_cuda13/xla_cuda_plugin.so")
    smi = f"echo '{H100}'; echo 'Tesla V100, 16384 MiB, 7.0, 550.54.14'"
    status, text = report(tmp_path, driver=12040, smi=smi, device_type="CUDA")
    assert status == 1
    assert "jax-cuda13-pjrt 0.9.0 (WARNING: Lazuli asks for ==0.11.*)" in text
    assert "GPU 0 NVIDIA H100 80GB HBM3, 81559 MiB, compute capability 9.0, driver 580.82.07 GPU 1" in text
    assert "compute capability 7.0, driver 550.54.14 (WARNING: CUDA 13 needs 7.5)" in text
    assert "FAILED: it runs CUDA up to 12.4, and the plugin for CUDA 13 needs driver 580 or later" in text


def test_an_idle_gpu_and_a_broken_nvidia_smi_fail_no_run_on_the_cpu(tmp_path):
    smi = "echo 'Driver/library version mismatch'; exit 18"
    status, text = report(tmp_path, driver=13000, smi=smi, device_type="CPU")
    assert status == 0 and "FAILED" not in text
    assert "nvidia-smi says: Driver/library version mismatch NVIDIA driver runs CUDA up to 13.0" in text
    assert "CUDA plugin WARNING: it is not installed" in text


@pytest.mark.parametrize(
    ("of_torch", "major", "extra"), [(None, 13, "cuda"), ("12.8", 12, "cuda12"), ("13.2", 13, "cuda")]
)
def test_the_plugin_has_pytorchs_version_of_cuda(of_torch, major, extra, tmp_path, monkeypatch):
    for each in 12, 13:
        pretend_to_install(
            tmp_path, f"jax-cuda{each}-pjrt", "0.11.2", f"jax_plugins/xla_cuda{each}/xla_cuda_plugin.so"
        )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", of_torch)
    library = str(tmp_path / f"jax_plugins/xla_cuda{major}/xla_cuda_plugin.so")
    assert (cuda.installed_plugin(), cuda.extra_to_install()) == ((library, major), extra)


def test_a_tpu_and_an_old_libtpu_are_named(tmp_path, monkeypatch):
    (tmp_path / "bus/0").mkdir(parents=True)
    (tmp_path / "bus/0/vendor").write_text("0x1ae0\n")
    (tmp_path / "bus/0/device").write_text("0x006f\n")
    monkeypatch.setattr(tpu, "PCI_DEVICES", tmp_path / "bus")
    missing = "FAILED: it is not installed; install Lazuli's `tpu` extra"
    assert dict(tpu_checkup.rows()) == {"TPU": "1 x v6e", "TPU plugin": missing}
    pretend_to_install(tmp_path, "libtpu", "0.0.21")
    monkeypatch.syspath_prepend(tmp_path)
    assert dict(packages.rows())["libtpu"] == "0.0.21 (WARNING: Lazuli asks for >=0.0.30)"
