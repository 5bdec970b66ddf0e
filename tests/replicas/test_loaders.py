import copy
import threading

import pytest
import torch
from support import executions
from torch.utils.data import DataLoader

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from torch_xla.distributed.parallel_loader import MpDeviceLoader, ParallelLoader


def test_nested_batches_arrive_on_the_device_and_the_loader_keeps_its_attributes(device):
    dataset = [{"x": (torch.tensor(i), [i]), "name": f"n{i}"} for i in range(4)]
    inner = DataLoader(dataset, batch_size=2)
    loader = copy.copy(MpDeviceLoader(inner, device))
    assert (loader._loader, loader.dataset, loader.batch_size, len(loader)) == (inner, dataset, 2, 2)
    last = list(loader)[-1]
    assert (last["x"][0].device, last["x"][1][0].tolist(), last["name"]) == (device, [2, 3], ["n2", "n3"])


def test_each_step_is_launched_before_the_next_batch_is_loaded(device):
    launched, total = [], torch.zeros(1).to(device)

    def batches():
        for _ in range(3):
            launched.append(executions())
            yield torch.ones(1)

    for batch in MpDeviceLoader(batches(), device):
        total += batch
    assert (launched, executions(), met.metric_data("TransferFromDeviceTime")) == ([0, 1, 2], 3, None)


def test_several_batches_can_share_a_step(device):
    total = torch.zeros(1).to(device)
    for batch in MpDeviceLoader([torch.ones(1)] * 5, device, batches_per_execution=2):
        total += batch
    assert (executions(), total.item()) == (3, 5)


def test_a_datasets_exception_reaches_the_loop(device):
    seen = []
    with pytest.raises(ZeroDivisionError):
        for batch in MpDeviceLoader((6 // (3 - i) for i in range(9)), device):
            seen.append(batch)
    assert seen == [2, 3, 6]


def test_leaving_early_leaks_nothing(device):
    loader = MpDeviceLoader(DataLoader(torch.ones(100, 1000), batch_size=10), device)
    before = threading.active_count(), xm.get_memory_info()["bytes_used"]
    for _ in range(50):
        next(iter(loader))
    assert (threading.active_count(), xm.get_memory_info()["bytes_used"]) == before


def test_a_parallel_loader_deals_whole_rounds():
    loader = ParallelLoader(list(torch.arange(5)), ["xla:0", "xla:1"])
    second, first = (list(loader.per_device_loader(f"xla:{index}")) for index in (1, 0))
    assert [(batch.device.index, batch.item()) for batch in first + second] == [
        (0, 0),
        (0, 2),
        (1, 1),
        (1, 3),
    ]
    assert loader.per_device_samples() == 2
