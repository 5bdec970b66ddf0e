"""What a killed save leaves, and paths that start with a tilde."""

import fcntl
import os
import pwd
import subprocess
import sys
import time

import pytest
import torch
from support import environment, make_graph_new, python_command, run_python

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla import stablehlo
from torch_xla._internal.base import scratch, settings
from torch_xla.debug import graph_saver, metrics_saver, model_comparator, profiler
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel, consolidate_sharded_model_checkpoints
from torch_xla.experimental.distributed_checkpoint import CheckpointManager
from torch_xla.utils import serialization
from torch_xla.utils.checkpoint_tagger import CheckpointTagger


def export(folder):
    stablehlo.save_torch_model_as_stablehlo(torch.nn.ReLU(), (torch.ones(1),), folder)


def everything_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.fixture
def stalled_saves(tmp_path):
    """A process that is in the middle of a save of each kind, each on a thread."""
    code = """
        import os, sys, threading, torch, torch_xla.core.xla_model as xm
        from torch_xla.experimental.distributed_checkpoint import CheckpointManager
        from torch_xla.utils import serialization

        stalled, resume = threading.Semaphore(0), threading.Event()

        class Slow:
            def __reduce__(self):
                stalled.release()
                resume.wait()
                return set, ()

        data = {"w": torch.ones(2).to("xla"), "slow": Slow()}
        manager = CheckpointManager("steps", 1, chkpt_on_preemption=False)
        saves = [(xm.save, data, "plain"), (serialization.save, data, "split"), (manager.save, 1, data)]
        threads = [threading.Thread(target=save, args=arguments) for save, *arguments in saves]
        for thread in threads:
            thread.start()
            stalled.acquire()
        print(flush=True)
        sys.stdin.readline()
        resume.set()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python_command(code), cwd=tmp_path, env=environment(), **pipes) as process:
        assert process.stdout.readline() == b"\n"
        yield process
        process.kill()


def save_each_kind(folder):
    data = {"w": torch.zeros(2).to("xla")}
    xm.save(data, folder / "other")
    serialization.save(data, folder / "split")
    CheckpointManager(folder / "steps", 1, chkpt_on_preemption=False).save(2, data)


@pytest.mark.slow
def test_the_next_save_removes_what_a_killed_one_left(stalled_saves, tmp_path):
    (tmp_path / ".notes.partial").touch()
    (tmp_path / "steps" / "7").mkdir()
    stalled_saves.kill()
    stalled_saves.wait()
    save_each_kind(tmp_path)
    assert sorted(os.listdir(tmp_path)) == [".notes.partial", "other", "split", "split.tensors", "steps"]
    assert len(os.listdir(tmp_path / "split.tensors")) == 1
    assert sorted(os.listdir(tmp_path / "steps")) == ["2", "7"]


@pytest.mark.slow
def test_a_save_that_another_process_is_making_is_left_alone(stalled_saves, tmp_path):
    save_each_kind(tmp_path)
    stalled_saves.communicate(b"\n")
    assert (
        torch.load(tmp_path / "plain")["w"].tolist() == serialization.load(tmp_path / "split")["w"].tolist()
    )
    assert CheckpointManager(tmp_path / "steps", 1, chkpt_on_preemption=False).all_steps() == [1, 2]


def test_what_another_host_left_goes_only_once_it_is_old(tmp_path):
    recent, old, of_a_release = (tmp_path / f".{token}.partial" for token in ("a" * 24, "b" * 24, "c" * 16))
    for path, days in (recent, 0), (old, 2), (of_a_release, 2):
        path.touch()
        os.utime(path, (time.time() - days * 86400,) * 2)
    xm.save({}, tmp_path / "new")
    assert everything_in(tmp_path) == [recent.name, "new"]


def test_a_large_folder_is_not_listed_for_each_save(tmp_path, monkeypatch):
    listings = []
    monkeypatch.setattr(os, "listdir", lambda folder: listings.append(folder) or ["file"] * 10_000)
    for _ in range(12):
        with scratch.claim(tmp_path):
            pass
    assert len(listings) == 2


@pytest.mark.slow
def test_an_export_or_a_launch_that_was_killed_is_no_obstacle(tmp_path):
    code = f"""
        import os, signal, sys, torch, torch_xla
        if sys.argv[1] == "launch":
            torch_xla.launch(lambda rank: os.killpg(0, signal.SIGKILL), start_method="fork")
        replace = os.replace
        os.replace = lambda *paths: (replace(*paths), os.kill(os.getpid(), signal.SIGKILL))
        torch_xla.save_torch_model_as_stablehlo(torch.nn.ReLU(), (torch.ones(1),), {str(tmp_path / "model")!r})
    """
    variables = {"CPU_NUM_DEVICES": "2", "TMPDIR": str(tmp_path)}
    for job in "launch", "export":
        subprocess.run([*python_command(code), job], env=environment(**variables), start_new_session=True)
    assert list(tmp_path.glob("lazuli-*")) and list(tmp_path.glob("model/.*"))
    export(tmp_path / "model")
    run_python("import torch_xla; torch_xla.launch(abs)", **variables)
    assert not list(tmp_path.glob("lazuli-*")) and not list(tmp_path.glob("model/.*"))


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder must stay empty."""
    for name in "home", "work":
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    assert everything_in(tmp_path / "work") == []


@pytest.fixture
def cache(home, monkeypatch):
    monkeypatch.setenv("XLA_PERSISTENT_CACHE_PATH", "")
    monkeypatch.setenv("XLA_PERSISTENT_CACHE_READ_ONLY", "")
    xr.initialize_cache("~/cache")
    yield home / "cache"
    monkeypatch.setenv("XLA_PERSISTENT_CACHE_PATH", "")
    torch_xla._XLAC.open_disk_cache()


@pytest.mark.compiled
def test_the_compile_cache_drops_a_killed_writers_file_and_keeps_a_live_ones(cache):
    cache.mkdir()
    dead, live = (cache / f"{'0' * 32}.{writer}-ab.lazuli" for writer in (1, 2))
    dead.touch()
    with live.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        make_graph_new().cpu()
    assert (dead.exists(), live.exists(), len(os.listdir(cache))) == (False, True, 2)


def test_saves_and_loads_take_a_tilde_for_the_home_folder(home, device):
    x = torch.ones(2).to(device)
    xm.save(x, "~/plain")
    serialization.save(x, "~/split")
    export("~/export")
    CheckpointManager("~/steps", 1, chkpt_on_preemption=False).save(1, {"x": x})
    model = XlaFullyShardedDataParallel(torch.nn.Linear(2, 2).to(device))
    xm.save({"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}, "~/rank-0.pth")
    consolidate_sharded_model_checkpoints("~/rank-", save_path="~/whole")
    assert stablehlo.StableHLOGraphModule.load("~/export")(x[:1]).tolist() == [1]
    assert serialization.load("~/split").tolist() == [1, 1]
    assert {"plain", "split", "export", "steps", "whole"} < set(os.listdir(home))


def test_the_debugging_tools_take_a_tilde_for_the_home_folder(home, device):
    x = torch.ones(2, device=device)
    graph_saver.save_tensors_graph("~/graphs", "x", [x])
    metrics_saver.save_metrics("~/metrics")
    profiler.start_trace("~/profile")
    profiler.stop_trace()
    model_comparator.configure("~/run")
    model_comparator.save("x", x)
    model_comparator.configure(None)
    assert model_comparator.compare("~/run", home / "run") == ""
    assert model_comparator.tensor_file_compare("~/run/x.0", "~/run/x.0") == ""
    assert sorted(os.listdir(home)) == ["graphs", "metrics", "profile", "run"]


def test_a_checkpoint_keeps_its_tag_under_either_spelling(home):
    tagger = CheckpointTagger(remover=pytest.fail)
    for name, path in ("best", "~/1"), ("latest", home / "1"), ("latest", home / "2"):
        tagger.tag(name, path)
    assert tagger.tags == {"best": "~/1", "latest": home / "2"}


@pytest.mark.parametrize("name", [each.name for each in settings.table() if each.allowed == "a path"])
def test_a_setting_that_is_a_path_is_expanded_as_python_would(name, home, monkeypatch):
    user = pwd.getpwuid(os.getuid()).pw_name
    with monkeypatch.context() as changes:
        for path in "~", "~/a b", f"~{user}/a", "~no such user/a", "./~", "a/~/b":
            changes.setenv(name, path)
            assert settings.text(name) == os.path.expanduser(path)


@pytest.mark.slow
def test_xlas_flags_and_a_script_to_plan_take_a_tilde_too(home):
    code = """
        import torch, torch_xla
        (torch.ones(2, device="xla") + 1).cpu()
        torch_xla.set_custom_compile_options({"xla_dump_to": "~/later"})
        (torch.ones(3, device="xla") + 1).cpu()
    """
    run_python(code, XLA_FLAGS="--xla_dump_to=~/dump", LAZULI_COMPILE="always")
    assert sorted(os.listdir(home)) == ["dump", "later"]
    command = [sys.executable, "-m", "torch_xla.plan", "~/absent.py"]
    assert f"{home}/absent.py is not a file" in subprocess.run(command, capture_output=True, text=True).stderr
