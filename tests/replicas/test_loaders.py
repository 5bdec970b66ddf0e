import copy
import itertools
import threading

import pytest
import torch
from on_devices import grid, on_devices, spec_for, spec_of
from support import executions
from torch.utils.data import DataLoader

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.utils.utils as xu
from torch_xla.distributed.data_parallel import DataParallel
from torch_xla.distributed.parallel_loader import MpDeviceLoader, ParallelLoader
from torch_xla.distributed.spmd import ShardingSpec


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


class Countdown:
    """An iterator with no `__iter__`."""

    def __init__(self):
        self.left = 3

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return torch.tensor(self.left)


class Source:
    def __iter__(self):
        return Countdown()


class Rewinding(Countdown):
    def __iter__(self):
        self.left = 3
        return self


@pytest.mark.parametrize("source", [Source(), Rewinding(), xu.SampleGenerator(torch.tensor(1), 3)])
def test_a_pass_ends_whatever_its_iterators_own_iter_does(source, device):
    loader = MpDeviceLoader(source, device)
    assert [sum(batch.item() for batch in itertools.islice(loader, 9)) for _ in range(2)] == [3, 3]
    counts = DataParallel(torch.nn.Identity)(
        lambda _, batches, *__: len(list(itertools.islice(batches, 9))), source
    )
    assert counts == [1, 1]


@pytest.mark.parametrize(
    "source", [xu.SampleGenerator(0, 3), xu.FnDataGenerator(abs, 2, torch.ones, count=3)]
)
def test_an_iterator_over_generated_batches_goes_on_from_where_it_stands(source):
    batches = iter(source)
    next(batches)
    assert (len(list(batches)), len(list(batches)), len(list(source))) == (2, 0, 3)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(is_sorted, device):
    sequences = [torch.randn(length, 2) for length in ((3, 2) if is_sorted else (2, 3))]
    packed, gru = torch.nn.utils.rnn.pack_sequence(sequences, is_sorted), torch.nn.GRU(2, 4)
    expected = gru(packed)[1]
    gru.to(device)
    [loaded] = MpDeviceLoader([{"words": packed}], device)
    for moved in loaded["words"], xm.send_cpu_data_to_device(packed, device):
        assert moved.batch_sizes.is_cpu
        torch.testing.assert_close(gru(moved)[1].cpu(), expected)


@on_devices()
def test_an_input_sharding_passes_over_what_stays_on_the_cpu():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(1)])
    [moved] = MpDeviceLoader([packed], "xla", input_sharding=ShardingSpec(grid(), ("x",)))
    assert (spec_of(moved.data), moved.batch_sizes.is_cpu) == (spec_for("x"), True)


class Padded:
    def __init__(self):
        self.parts = {"words": torch.ones(2), "lengths": torch.ones(1)}


class MovedInPlace(Padded):
    def to(self, device):
        self.parts["words"] = self.parts["words"].to(device)


class MovedByUs(Padded):
    def to(self, device):
        return xm.send_cpu_data_to_device(self, device)


class Converted(Padded):
    def to(self, unit, exactly):
        raise AssertionError("it has nothing to do with devices")


@pytest.mark.parametrize("kind, stays", [(MovedInPlace, True), (MovedByUs, False), (Converted, False)])
def test_a_batchs_own_to_says_what_moves_and_the_original_is_left_alone(kind, stays, device):
    original = kind()
    [moved] = MpDeviceLoader([original], device)
    assert (moved.parts["words"].device, moved.parts["lengths"].is_cpu) == (device, stays)
    assert original.parts["words"].is_cpu
