"""The hardware check survives what a device may do to it, and goes on where it stopped."""

import contextlib
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import stand_in
import torch
from support import environment

from hardware import ROOT, building, report
from hardware.__main__ import environment_for, run_checks
from hardware.checks.comparing import assert_accurate
from hardware.plan import Check, checks_for
from hardware.results import Result, Results, Verdict
from hardware.worker import Worker


def running(name, code, **options):
    return Check(name, "builtins.exec", (code,), shares_process=True, **options)


def run(checks, path, fingerprint="same", seconds=math.inf):
    results = Results(path, fingerprint)
    with contextlib.closing(Worker(environment_for("CPU", site=None))) as worker:
        left = [check for check in checks if check.name not in results]
        run_checks(left, worker, results, time.monotonic() + seconds)
    return results


def has_ended(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return True


def test_a_crash_a_hang_and_an_error_are_each_one_result(tmp_path):
    hang = "import subprocess; child = subprocess.Popen(['sleep', '600']); print(child.pid, flush=True); child.wait()"
    checks = [
        running("crashes", "import os; print('last words', flush=True); os.abort()"),
        running("raises", "raise ValueError('a | b')"),
        running("lacks", "from hardware.results import Skip; raise Skip('needs a tape drive')"),
        running("hangs", hang, seconds_allowed=2),
        running("passes", "print('noise')"),
    ]
    results = run(checks, tmp_path / "results.json")
    assert [result.verdict for result in results.values()] == ["FAILED", "FAILED", "skipped", "FAILED", "ok"]
    assert has_ended(int(results["hangs"].details.split()[0]))
    text = report.render("CPU", checks, results)
    for words in (
        "crashed: Aborted",
        "last words",
        r"ValueError: a \| b",
        "no result in 2 s",
        "3 failed, 1 skipped",
    ):
        assert words in text


def test_a_run_goes_on_from_the_last_unless_something_has_changed(tmp_path):
    path, ran, gate = tmp_path / "results.json", tmp_path / "ran", tmp_path / "gate"
    checks = [
        running("first", f"with open({str(ran)!r}, 'a') as file: file.write('x')"),
        running("slow", f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)"),
    ]
    run(checks[:1], path)
    cut_short = run(checks, path, seconds=0.2)
    assert list(cut_short) == ["first"] and "1 have not run" in report.summary(checks, cut_short)
    gate.touch()
    assert list(run(checks, path)) == ["first", "slow"] and ran.read_text() == "x"
    assert list(run(checks, path, "changed")) == ["first", "slow"] and ran.read_text() == "xx"
    path.write_text("{ damaged")
    assert Results(path, "changed") == {}


def test_the_report_sets_the_device_beside_pytorchs_own_ways():
    times = {"xla": 10.0, "eager": 30.0, "inductor": 8.0}
    results = {
        f"speed: gpt_large, bfloat16, {way}": Result(figures={"step_ms": ms}) for way, ms in times.items()
    }
    text = report.render("CUDA", checks_for("CUDA", site=None), results)
    assert "| gpt_large | bfloat16 | 10.00 | 30.00 | 8.00 | 3.00x | 0.80x |" in text


@pytest.mark.parametrize(
    "spoil", [lambda x: x.half().float(), lambda x: x.index_fill(0, torch.tensor(0), math.nan)]
)
def test_a_result_with_a_nan_or_too_few_bits_fails(spoil):
    exact = torch.randn(1000, dtype=torch.float64)
    assert_accurate("x", (exact.float(), exact.float(), exact), floor=1e-4)
    with pytest.raises(AssertionError, match="x is off by"):
        assert_accurate("x", (spoil(exact.float()), exact.float(), exact), floor=1e-4)


def check(device, folder, *arguments, **settings):
    command = [sys.executable, "-m", "hardware", device, "--installed", "--folder", folder, *arguments]
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        command, env=environment(PYTHONPATH=path, **settings), capture_output=True, text=True
    )
    return done.returncode, (folder / f"{device.lower()}-report.md").read_text()


def test_a_device_that_does_not_start_ends_the_run(tmp_path):
    status, text = check("ACME", tmp_path, PJRT_DEVICE="ACME")
    assert status == 1 and "0 passed, 1 failed" in text and "not a known device type" in text


ALL_VALUES = ["transfers", "training", "operators", "errors", "threads", "SPMD", "cache", "doctor"]
ALL_VALUES += ["offloading", "float8", "kernels", "buckets"]


@pytest.mark.parametrize(
    ("name", "only", "passed"),
    [
        ("cuda", ["errors", "threads", "matmuls"], 4),
        pytest.param("cuda", ALL_VALUES, 29, marks=pytest.mark.slow),
        pytest.param("tpu", ALL_VALUES, 29, marks=pytest.mark.slow),
    ],
)
def test_the_stand_in_passes(tmp_path, name, only, passed):
    settings = stand_in.settings(device_count=2, platform_name=name)
    status, text = check("VENDOR", tmp_path, "--minutes", "60", "--only", *only, **settings)
    assert status == 0 and f"{passed} passed, 0 failed, 0 skipped" in text, text
    assert f"| start | {Verdict.PASSED} " in text and "2 x " in text


@pytest.mark.slow
def test_the_checks_of_several_processes_pass_on_cpus(tmp_path):
    only = ["collectives", "mesh of processes"]
    status, text = check("CPU", tmp_path, "--minutes", "60", "--only", *only, CPU_NUM_DEVICES="2")
    assert status == 0 and "3 passed, 0 failed, 0 skipped" in text, text


def test_the_build_stops_at_the_deadline_and_says_why_it_fails(tmp_path, monkeypatch):
    with pytest.raises(TimeoutError):
        building.build(tmp_path / "cut short", deadline=time.monotonic())
    monkeypatch.setenv("CMAKE_ARGS", "'-DCMAKE_CXX_COMPILER=no such compiler'")
    with pytest.raises(building.BuildError, match="no such compiler"):
        building.build(tmp_path / "failing", deadline=time.monotonic() + 600)
