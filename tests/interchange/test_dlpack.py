"""DLPack shares a value's memory, and a program never writes to memory that is shared."""

import gc
import weakref

import numpy as np
import plugin_under_test
import pytest
import torch

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla.utils import dlpack

MEMORY = {"CPU": "cpu", "CUDA": "cuda"}.get(plugin_under_test.DEVICE)
shares = pytest.mark.skipif(MEMORY is None, reason="other plugins copy through the host")


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.t(), lambda x: x[1, 1], lambda x: x[:0], lambda x: x[1:]]
)
def test_values_go_both_ways(dtype, view):
    x = torch.arange(6).view(2, 3).to(dtype)
    assert torch.equal(torch.from_dlpack(dlpack.to_dlpack(view(x.to("xla")))).cpu(), view(x))
    assert torch.equal(dlpack.from_dlpack(view(x)).cpu(), view(x))


@shares
@pytest.mark.parametrize("mode", ["auto", "always"])
def test_lent_memory_is_the_devices_own_and_outlasts_its_writes(mode, monkeypatch):
    monkeypatch.setenv("LAZULI_COMPILE", mode)
    x = torch.ones(43).to("xla") * 2
    lent = torch.from_dlpack(dlpack.to_dlpack(x))
    lent[0] = 5
    assert (lent.device.type, lent.sum().item(), x.sum().item()) == (MEMORY, 89, 89)
    x.add_(1)
    torch_xla.sync(wait=True)
    del x
    assert lent[:2].tolist() == [5, 2]


@shares
def test_borrowed_memory_is_not_copied_or_overwritten():
    source = torch.ones(64, device=MEMORY)
    x = dlpack.from_dlpack(source)
    source[0] = 5
    assert (source.sum().item(), x.sum().item(), met.metric_data("TransferToDeviceTime")) == (68, 68, None)
    x.mul_(2)
    assert (x[:2].tolist(), source[:2].tolist()) == ([10, 2], [5, 1])


def test_a_borrowed_array_lives_as_long_as_the_tensor():
    array = np.zeros(32, np.float32)
    aligned = array[-array.ctypes.data % 64 // 4 :][:8]
    alive, x = weakref.ref(aligned), dlpack.from_dlpack(aligned)
    del array, aligned
    assert (x + 1).sum().item() == 8
    del x
    torch_xla.sync(wait=True)
    gc.collect()
    assert alive() is None
