"""Devices, the runtime's answers, `xm` and the metrics, in one process."""

import collections
import dataclasses
import re

import pytest
import torch
from support import executions, run_python

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr


def test_devices_are_listed_and_described():
    assert torch_xla.device() == torch.ones(1, device="xla").device == torch.device("xla:0")
    assert torch_xla.devices() == [torch.device("xla:0"), torch.device("xla:1")]
    assert torch_xla.device_count() == xr.global_runtime_device_count() == 2
    assert torch_xla.real_devices() == xm.xla_real_devices() == ["CPU:0", "CPU:1"]
    assert xm.get_xla_supported_devices() == ["xla:0", "xla:1"]
    assert xm.get_xla_supported_devices(1) == ["xla:0"]
    assert xm.get_xla_supported_devices("TPU") == xm.get_xla_supported_devices(devkind="TPU") == []
    assert xr.device_type() == xm.xla_device_hw("xla:1") == "CPU"
    assert [entry["name"] for entry in xr.global_runtime_device_attributes()] == ["CPU:0", "CPU:1"]


def test_an_index_changes_the_current_device():
    try:
        assert (
            torch_xla.device(1)
            == torch_xla.device()
            == torch.ones(1, device="xla").device
            == torch.device("xla:1")
        )
    finally:
        torch_xla.device(0)


def test_each_device_computes_and_tensors_move_between_them():
    on_second = (torch.ones(2, device="xla:0") + 1).to("xla:1") * 3
    assert (on_second.device, on_second.tolist()) == (torch.device("xla:1"), [6, 6])


def test_a_lone_process_is_the_only_replica(device, capsys):
    assert (xr.world_size(), xr.global_ordinal(), xr.local_ordinal(), xr.host_index()) == (1, 0, 0, 0)
    x = torch.tensor([2.0, 4.0], device=device)
    assert xm.all_reduce(xm.REDUCE_SUM, x, 0.5).tolist() == [1, 2]
    xm.all_reduce(xm.REDUCE_SUM, [x], 2)
    assert xm.all_gather(x).tolist() == [4, 8]
    assert xm.rendezvous("tag", b"payload") == [b"payload"]
    assert xm.mesh_reduce("tag", 7, sum) == 7
    xm.master_print("hello")
    assert capsys.readouterr().out == "hello\n"


def test_optimizer_step_steps_and_can_end_the_step(device):
    weight = torch.nn.Parameter(torch.ones(2, device=device))
    (weight * 3).sum().backward()
    xm.optimizer_step(torch.optim.SGD([weight], lr=0.5), barrier=True)
    assert executions() == 1
    assert weight.tolist() == [-0.5, -0.5]


def test_seeding_repeats_the_draws_and_each_draw_is_new(device):
    def draws():
        return [torch.rand(4, device=device).tolist() for _ in range(2)]

    torch_xla.manual_seed(5)
    first, second = draws()
    assert first != second
    state = xm.get_rng_state()
    following = draws()
    torch_xla.manual_seed(5)
    assert draws() == [first, second]
    xm.set_rng_state(torch.tensor(state).item())
    with xm.fork_rng():
        assert draws() == following
    assert draws() == following


def test_nested_data_moves_with_its_types_and_its_sharing(device):
    @dataclasses.dataclass(frozen=True)
    class Batch:
        pair: tuple
        name: str

    pair = collections.namedtuple("Pair", "first second")
    shared = torch.ones(2)
    moved = xm.send_cpu_data_to_device({"batch": Batch(pair(shared, [shared]), "a")}, device)["batch"]
    assert moved.pair.first.device == device
    assert moved.pair.first is moved.pair.second[0]
    back = xm._maybe_convert_to_cpu(moved)
    assert (back.name, back.pair.first.is_cpu, back.pair.first.tolist()) == ("a", True, [1, 1])


def test_memory_info_counts_live_tensors(device):
    before = xm.get_memory_info()["bytes_used"]
    held = torch.ones(1000).to(device)
    assert xm.get_memory_info()["bytes_used"] == before + 4000
    del held
    assert xm.get_memory_info()["bytes_used"] == before


def test_metrics_count_what_happened_and_clear(device):
    for _ in range(2):
        torch.ones(7, 11, 13).to(device).tan().cpu()
    counts = {name: met.metric_data(name)[0] for name in met.metric_names() if name.endswith("Time")}
    assert counts == {
        "CompileTime": 1,
        "ExecuteTime": 2,
        "TransferToDeviceTime": 2,
        "TransferFromDeviceTime": 2,
    }
    assert [met.counter_value(name) for name in ("UncachedCompile", "CachedCompile", "xla::tan")] == [1, 1, 2]
    assert re.search(
        r"Metric: ExecuteTime\n  TotalSamples: 2\n  Accumulator: \S+us\n", met.short_metrics_report()
    )
    assert "Counter: xla::tan\n  Value: 2\n" in met.metrics_report()
    met.clear_all()
    assert (met.metrics_report(), met.counter_value("xla::tan"), met.metric_data("ExecuteTime")) == (
        "",
        None,
        None,
    )


def test_a_fallback_is_right_and_counted(device):
    counts = (torch.tensor([0.0, 1, 0, 0]).to(device) * 2).histogram(2).hist
    assert (counts.device, counts.tolist()) == (device, [3, 1])
    assert met.executed_fallback_ops() == ["aten::histogram"]


def test_a_fallback_can_be_forbidden(device, monkeypatch):
    monkeypatch.setenv("LAZULI_FALLBACK", "error")
    with pytest.raises(NotImplementedError, match=r"aten::histogram .* LAZULI_FALLBACK=error"):
        torch.ones(2, device=device).histogram(2)


def test_a_fallback_warns_once():
    done = run_python("""
        import warnings, torch, torch_xla
        warnings.simplefilter("always")
        for _ in range(3):
            torch.ones(2, device="xla").histogram(2)
    """)
    assert done.stderr.count("aten::histogram runs on the CPU") == 1
