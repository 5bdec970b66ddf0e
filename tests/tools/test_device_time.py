"""A profile says which operators and modules the device's time went to."""

import json

import plugin_under_test
import pytest
import torch
from on_devices import on_devices
from support import compiles, to_device
from torch import nn
from torch.profiler import profile, record_function

import torch_xla
import torch_xla.debug.profiler as xp
import torch_xla.distributed.spmd as xs
from torch_xla._internal.profiling import table
from torch_xla._internal.profiling.timeline import Work
from torch_xla.experimental.capture import capture
from torch_xla.experimental.scan import scan

pytestmark = pytest.mark.skipif(plugin_under_test.DEVICE != "CPU", reason="other plugins time themselves")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96))
        self.head = nn.Linear(96, 32)

    def forward(self, x):
        return self.head(self.body(x)).square().mean()


def rows_of(profiler):
    return {row.key: row for row in profiler.key_averages()}


def operators_in(profiler, folder):
    profiler.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == "xla_operator"], events


@pytest.mark.parametrize("way", ["always", "auto"], ids=["compiled", "replayed"])
def test_the_table_has_the_device_time_of_operators_and_modules(way, monkeypatch):
    monkeypatch.setenv("LAZULI_COMPILE", way)
    model, x = Net().to("xla"), to_device(torch.randn(48 + len(way), 64))
    with profile() as profiler:
        with record_function("forward"):
            loss = model(x)
        loss.backward()
        torch_xla.sync()
    rows = rows_of(profiler)
    total = {key: row.device_time_total for key, row in rows.items()}
    transposes = total.get("XLA xla::read_view", 0)  # A view is recorded by the operator that reads it.
    assert 0 <= rows["aten::addmm"].self_device_time_total - total["XLA aten::addmm"] <= transposes
    assert 0 < total["XLA aten::addmm"] <= total["aten::linear"] < total["forward"]
    assert total["AddmmBackward0"] > 0
    parts = [total[f"nn.Module: Net.body.{i}"] for i in range(2)]
    assert min(parts) > 0 and total["nn.Module: Net.body"] == sum(parts)
    assert total["nn.Module: Net"] >= total["nn.Module: Net.body"] + total["nn.Module: Net.head"]
    assert "Self XLA" in profiler.key_averages().table(sort_by="self_device_time_total")


def test_an_events_time_does_not_depend_on_when_it_starts():
    starts = [2**power * 1000 - early for power in range(3, 37) for early in (1, 1234, 6999)]
    work = [Work("aten::mm", "dot.1", f"Net{start}", "Device", start, 7000, 0, 0) for start in starts]
    events = table.device_events([], work, 0)
    assert [event.time_range.elapsed_us() for event in events] == [7] * 2 * len(work)


def test_the_trace_has_both_passes_of_each_module_within_the_programs_run(tmp_path):
    model, x = Net().to("xla"), to_device(torch.randn(40, 64))
    with profile() as profiler:
        model(x).backward()
        torch_xla.sync()
    operators, events = operators_in(profiler, tmp_path)
    found = {(event["name"], event["args"].get("module")) for event in operators}
    assert found >= {
        ("aten::addmm", "Net.body.0"),
        ("aten::addmm", "Net.head"),
        ("aten::mm", "Net.body.0"),
        ("aten::mm", "Net.head"),
        ("aten::native_layer_norm_backward", "Net.body.1"),
    }
    (run,) = (event for event in events if event["name"] == "Execute")
    assert all(run["ts"] <= event["ts"] <= run["ts"] + run["dur"] for event in operators)


def test_layers_that_share_a_program_keep_their_own_names(tmp_path):
    model = nn.ModuleDict({"first": nn.Linear(64, 64), "second": nn.Linear(64, 64)}).to("xla")
    model.forward = lambda name, x: model[name](x)
    x = to_device(torch.randn(33, 64))
    with profile() as profiler, torch.no_grad():
        for name in model:
            model(name, x).cpu()
    operators, _ = operators_in(profiler, tmp_path)
    matmuls = sorted((x["ts"], x["args"]["module"]) for x in operators if x["name"] == "aten::addmm")
    assert [*dict.fromkeys(name for _, name in matmuls)] == ["ModuleDict.first", "ModuleDict.second"]
    assert compiles() == 1


def test_a_profile_changes_no_result_and_makes_no_program_compile_again(tmp_path):
    def train(is_profiled):
        torch.manual_seed(0)
        model, x = Net().to("xla"), to_device(torch.randn(41, 64))
        optimizer = torch.optim.AdamW(model.parameters())
        if is_profiled:
            xp.start_trace(tmp_path)
        for _ in range(3):
            optimizer.zero_grad()
            model(nn.functional.dropout(x)).backward()
            optimizer.step()
            torch_xla.sync()
        if is_profiled:
            xp.stop_trace()
        return [parameter.detach().cpu() for parameter in model.parameters()], compiles()

    torch.testing.assert_close(train(False), train(True), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["captured", "openxla", "scan"])
def test_operators_inside_a_call_or_a_loop_are_named(way):
    weight, x = to_device((torch.randn(64, 64), torch.randn(5, 37, 64)))
    run = {
        "captured": capture(lambda x: x @ weight),
        "openxla": torch.compile(lambda x: x @ weight, backend="openxla"),
        "scan": lambda x: scan(lambda carry, row: (carry @ weight, row), x[0], x)[0],
    }[way]
    for _ in range(3):
        run(x).cpu()
    with profile() as profiler:
        run(x).cpu()
    assert rows_of(profiler)["XLA aten::mm"].device_time_total > 0


@on_devices(processes=1)
def test_a_sharded_program_is_attributed_too():
    model, x = Net(), torch.randn(512, 64)
    expected, model, x = model(x).item(), model.to("xla"), to_device(x)
    xs.mark_sharding(x, xs.get_1d_mesh("data"), ("data", None))
    with profile() as profiler:
        assert model(x).item() == pytest.approx(expected, rel=1e-5)
    rows = rows_of(profiler)
    assert rows["aten::linear"].device_time_total > 0 and rows["nn.Module: Net.head"].device_time_total > 0
