import os

import pytest
import torch
from forked import forked, printed
from support import executions

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import tpu

NOTICE = "Lazuli is emulating a TPU on the CPU (LAZULI_EMULATE_TPU=3).\n"


@pytest.mark.parametrize("value", ["", "0"])
@forked()
def test_no_tpu_is_claimed_unless_asked_for(value):
    os.environ["LAZULI_EMULATE_TPU"] = value
    assert (tpu.num_available_devices(), xr.device_type(), xm.xla_device_hw("xla")) == (0, "CPU", "CPU")
    assert xm.get_xla_supported_devices("TPU") == []
    with pytest.raises(OSError, match="no TPU"):
        tpu.get_tpu_env()
    assert printed() == ""


@pytest.mark.parametrize("device_type", ["", "CPU", "TPU"])
@forked(LAZULI_EMULATE_TPU="3")
def test_every_probe_finds_the_emulated_cores_and_one_line_says_so(device_type):
    os.environ["PJRT_DEVICE"] = device_type
    assert (tpu.num_available_devices(), xr.device_type()) == (3, "TPU")
    assert tpu.get_tpu_env()["ACCELERATOR_TYPE"] == "emulated-3"
    assert not torch.xla.is_initialized()
    assert xm.get_xla_supported_devices("TPU") == ["xla:0", "xla:1", "xla:2"]
    assert (xm.xla_device_hw("xla:2"), torch_xla.real_devices()[2]) == ("TPU", "TPU:2")
    xr.set_device_type("TPU")
    assert torch.ones(3, device="xla:2").sum().item() == 3
    assert printed() == NOTICE


@forked(LAZULI_EMULATE_TPU="3")
def test_a_launch_has_a_rank_for_each_core_and_one_line_in_all():
    def check(rank):
        assert xm.mesh_reduce("types", xm.xla_device_hw("xla"), list) == ["TPU"] * 3

    torch_xla.launch(check, start_method="fork")
    assert printed() == NOTICE


@forked()
def test_a_setting_that_cannot_be_met_is_named():
    os.environ["LAZULI_EMULATE_TPU"] = "yes"
    with pytest.raises(ValueError, match="LAZULI_EMULATE_TPU must be a whole number"):
        xr.device_type()
    os.environ.update(LAZULI_EMULATE_TPU="8", PJRT_DEVICE="CUDA")
    with pytest.raises(
        RuntimeError, match="LAZULI_EMULATE_TPU runs on the CPU, but the type of device is CUDA"
    ):
        xr.device_type()


def test_the_extensions_old_sync_runs_pending_work(device):
    doubled = torch.ones(2).to(device) * 2
    before = executions()
    torch_xla._XLAC._xla_sync_multi([doubled], devices=[], wait=True, sync_xla_data=False)
    assert executions() == before + 1
    assert (doubled.tolist(), executions()) == ([2, 2], before + 1)
