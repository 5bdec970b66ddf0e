"""Any PJRT plugin can be loaded, and one that cannot be used gives one clear error."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from plugin_under_test import cpu_library
from support import environment, run_python

from torch_xla._internal.plugins import cuda, tpu

VENDOR_PACKAGE = """
import os
from torch_xla.experimental.plugins import DevicePlugin

class Plugin(DevicePlugin):
    def library_path(self):
        return os.environ["REAL_PLUGIN"]

    def client_create_options(self):
        return {"cpu_device_count": 3}
"""


def test_each_fault_of_a_plugin_is_named_and_the_process_goes_on(tmp_path):
    source, headers = Path(__file__).with_name("broken_plugin.cpp"), Path(cpu_library()).with_name("include")
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-I", headers, source, "-o", tmp_path / "broken.so"], check=True
    )
    (tmp_path / "text.so").write_text("not a library")
    (tmp_path / "libtpu.so").write_text("must never be opened")
    program = f"""
        import os, pathlib, shutil, torch, torch_xla
        from torch_xla._internal.plugins import tpu
        os.chdir({str(tmp_path)!r})
        tpu.PCI_DEVICES = pathlib.Path("no devices")

        def refusal(library, device_type="ACME", **more):
            os.environ.update(more, PJRT_DEVICE=device_type, PJRT_LIBRARY_PATH=library and os.path.abspath(library))
            try:
                torch_xla.device()
            except (RuntimeError, ValueError) as error:
                return str(error)

        for fault, words in [
            ("old", "too old: it has API version 0.20"),
            ("new", "too new"),
            ("tiny", "no API version"),
            ("short", "lacks PJRT_Buffer_Destroy"),
            ("no entry", "lacks PJRT_Client_Compile"),
            ("no hardware", "no device"),
        ]:
            said = refusal(shutil.copy("broken.so", fault + ".so"), FAULT=fault)
            assert words in said, said
        assert "cannot load" in refusal("text.so") and "cannot load" in refusal("absent.so")
        assert "has no TPU" in refusal("libtpu.so") and "has no TPU" in refusal("text.so", "TPU")
        assert "not a known device type" in refusal("")
        assert "JSON" in refusal(os.environ["REAL_PLUGIN"], LAZULI_CLIENT_OPTIONS="devices=2")
        assert refusal(os.environ["REAL_PLUGIN"], LAZULI_CLIENT_OPTIONS="") is None
        assert torch.ones(2, device="xla").sum().item() == 2
    """
    run_python(program, PJRT_DEVICE="ACME", REAL_PLUGIN=cpu_library())


def test_a_vendors_package_supplies_a_device_that_gets_only_standard_stablehlo(tmp_path):
    (tmp_path / "acme.py").write_text(VENDOR_PACKAGE)
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch_xla.plugins]\nacme = acme:Plugin\nother = absent:Plugin\n")
    program = f"""
        import sys
        sys.path.append({str(tmp_path)!r})
        import torch, torch_xla, torch_xla.core.xla_model as xm, torch_xla.debug.metrics as met
        assert torch_xla.real_devices() == ["ACME:0", "ACME:1", "ACME:2"]
        layer = torch.nn.TransformerEncoderLayer(64, 2, 64, dropout=0, batch_first=True).to("xla")
        logits = layer(torch.ones(2, 256, 64).to("xla")).flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, torch.zeros(512, dtype=torch.long).to("xla"))
        loss.backward()
        assert "custom_call" not in xm.get_stablehlo()
        assert loss.item() > 0 and not met.counter_value("Replay")
    """
    run_python(program, PJRT_DEVICE="ACME", REAL_PLUGIN=cpu_library())


@pytest.mark.parametrize(("setting", "preallocates"), [("", False), ("true", True)])
def test_the_cuda_plugin_leaves_memory_to_pytorch_unless_told_otherwise(monkeypatch, setting, preallocates):
    monkeypatch.setenv("PJRT_ALLOCATOR_PREALLOCATE", setting)
    assert cuda.CudaPlugin().client_create_options()["preallocate"] is preallocates


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ("--xla_dump_to=x", " --xla_gpu_enable_nccl_comm_splitting=false"),
        ("--xla_gpu_enable_nccl_comm_splitting", ""),
    ],
)
def test_ranks_on_gpus_split_no_communicators_unless_told_to(monkeypatch, given, added):
    monkeypatch.setenv("XLA_FLAGS", given)
    cuda.CudaPlugin().configure_multiprocess(0, 2)
    assert os.environ["XLA_FLAGS"] == given + added


def test_a_file_of_flags_is_kept_when_a_default_is_added(monkeypatch, tmp_path):
    (tmp_path / "my flags").write_text("--xla_dump_to=x\n")
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "my flags"))
    cuda.CudaPlugin().configure_multiprocess(0, 2)
    assert os.environ["XLA_FLAGS"] == "--xla_dump_to=x --xla_gpu_enable_nccl_comm_splitting=false"


def test_only_googles_accelerators_count_as_tpus(tmp_path, monkeypatch):
    for i, (vendor, device) in enumerate([("0x1ae0", "0x0063"), ("0x1ae0", "0x0042"), ("0x10de", "0x0063")]):
        (tmp_path / str(i)).mkdir()
        (tmp_path / str(i) / "vendor").write_text(vendor + "\n")
        (tmp_path / str(i) / "device").write_text(device + "\n")
    monkeypatch.setattr(tpu, "PCI_DEVICES", tmp_path)
    assert tpu.chip_count() == 1


@pytest.mark.parametrize(
    ("device_type", "status", "words"), [("CPU", 0, "three training steps ok"), ("ACME", 1, "start FAILED")]
)
def test_the_doctor_reports_and_hides_secrets(device_type, status, words):
    settings = environment(PJRT_DEVICE=device_type, XLA_ACCESS_TOKEN="hunter2")
    done = subprocess.run(
        [sys.executable, "-m", "torch_xla.doctor"], env=settings, capture_output=True, text=True
    )
    assert done.returncode == status and words in " ".join(done.stdout.split()), done.stdout + done.stderr
    assert "hunter2" not in done.stdout
