"""Compiled programs outlive their process. A bad entry is a miss, and a bad disk is a warning."""

import itertools
import os
import shutil

import pytest
import torch
from support import compiles, replays, run_python

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr

TRAIN = """
    import torch, torch_xla, torch_xla.debug.metrics as met
    torch.manual_seed(0)
    model = torch.nn.Linear(6, 3).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        model(torch.ones(2, 6).to("xla")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
    counters = [met.counter_value(name) or 0 for name in ("UncachedCompile", "PersistentCacheHit", "Replay")]
    print(*counters, round(model.bias.cpu().sum().item(), 4))
"""
_lengths = itertools.count(901)


def test_a_second_process_compiles_nothing_and_other_flags_miss(tmp_path):
    path = str(tmp_path / "my cache")
    first = run_python(TRAIN, XLA_PERSISTENT_CACHE_PATH=path).stdout.split()
    second = run_python(TRAIN, XLA_PERSISTENT_CACHE_PATH=path).stdout.split()
    assert first[:2] == ["1", "0"] and second == ["0", "1", "0", first[3]]
    other = run_python(TRAIN, XLA_PERSISTENT_CACHE_PATH=path, XLA_FLAGS="--xla_cpu_max_isa=AVX")
    assert other.stdout.split() == first


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("XLA_PERSISTENT_CACHE_PATH", "XLA_PERSISTENT_CACHE_READ_ONLY"):
        monkeypatch.setenv(name, "")
    torch_xla.device()
    yield tmp_path / "cache"
    monkeypatch.undo()
    torch_xla._XLAC.open_disk_cache()


def run_new_program(length=None):
    length = length or next(_lengths)
    total = (torch.ones(length, device="xla") * 2).sum().item()
    assert total == 2 * length
    return length


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[: len(entry) // 2],
        lambda entry: entry[:-9] + bytes([entry[-9] ^ 1]) + entry[-8:],
        lambda entry: entry.replace(b"program 1", b"program 2", 1),
        None,
    ],
    ids=["empty", "truncated", "one bit", "another format", "whole"],
)
def test_only_a_whole_entry_is_used(folder, damage):
    length = next(_lengths)
    code = f'import torch, torch_xla; (torch.ones({length}, device="xla") * 2).sum().item()'
    run_python(code, XLA_PERSISTENT_CACHE_PATH=str(folder), LAZULI_COMPILE="always", CPU_NUM_DEVICES="2")
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole) if damage else whole)
    xr.initialize_cache(folder)
    run_new_program(length)
    assert (compiles(), replays()) == (1 if damage else 0, 0)
    assert entry.stat().st_size > len(whole) * 0.9


def test_a_program_with_long_sums_is_stored(folder, recwarn):
    xr.initialize_cache(folder)
    assert torch.ones(100, next(_lengths)).to("xla").sum(1).sum().item() > 90_000
    assert (len(list(folder.iterdir())), len(recwarn)) == (1, 0)


def test_a_read_only_cache_stores_nothing(folder):
    xr.initialize_cache(folder, readonly=True)
    run_new_program()
    assert not folder.exists() and met.counter_value("PersistentCacheMiss") == 1


def test_a_folder_that_cannot_be_written_warns_once(folder, recwarn):
    folder.write_text("a file is in the way")
    xr.initialize_cache(folder / "inside")
    run_new_program(), run_new_program()
    assert ["cannot take new programs" in str(warning.message) for warning in recwarn] == [True]


def test_the_oldest_entries_make_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("LAZULI_PERSISTENT_CACHE_MB", "1")
    xr.initialize_cache(folder)
    run_new_program()
    (entry,) = folder.iterdir()
    (folder / "notes.txt").write_bytes(bytes(2 << 20))
    for age in range(1, (2 << 20) // entry.stat().st_size):
        os.utime(shutil.copy(entry, folder / f"{age:032x}{entry.suffix}"), (age, age))
    run_new_program()
    assert sum(each.stat().st_size for each in folder.glob(f"*{entry.suffix}")) <= 1 << 20
    assert entry.exists() and (folder / "notes.txt").exists()


@pytest.mark.slow
def test_ranks_share_a_folder(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import torch, torch_xla, torch_xla.core.xla_model as xm, torch_xla.debug.metrics as met\n"
        "def job(rank):\n"
        "    assert xm.all_reduce('sum', torch.tensor(rank + 1).to('xla')).item() == 3\n"
        "    xm.master_print(xm.mesh_reduce('compiles', met.counter_value('UncachedCompile') or 0, sum))\n"
        "if __name__ == '__main__':\n"
        "    torch_xla.launch(job, start_method='fork')\n"
    )
    code = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    settings = {"XLA_PERSISTENT_CACHE_PATH": str(tmp_path / "cache"), "CPU_NUM_DEVICES": "2"}
    assert [int(run_python(code, **settings).stdout) > 0 for _ in range(2)] == [True, False]


def test_ranks_that_come_to_a_program_together_compile_it_once(tmp_path):
    code = """
        import torch, torch_xla, torch_xla.core.xla_model as xm, torch_xla.debug.metrics as met
        def job(rank):
            x = torch.full((9,), rank + 0.5).to("xla")
            for _ in range(60):
                x = x.sin().cumsum(0)
            xm.rendezvous("ready")
            torch_xla.sync(wait=True)
            for name in "UncachedCompile", "PersistentCacheHit":
                xm.master_print(xm.mesh_reduce(name, met.counter_value(name) or 0, sum))
        torch_xla.launch(job, start_method="fork")
    """
    done = run_python(
        code, XLA_PERSISTENT_CACHE_PATH=str(tmp_path), CPU_NUM_DEVICES="2", LAZULI_COMPILE="always"
    )
    assert done.stdout.split() == ["1", "1"] and len(list(tmp_path.iterdir())) == 1


@pytest.mark.slow
def test_a_compile_in_the_background_is_stored_before_the_exit(tmp_path):
    code = """
        import torch, torch_xla, torch_xla.debug.metrics as met
        for _ in range(3):
            x = torch.ones(9).to("xla")
            for _ in range(300):
                x = x.sin().cumsum(0)
            x.cpu()
        print(met.counter_value("BackgroundCompile"), met.counter_value("Replay"))
    """
    outputs = [run_python(code, XLA_PERSISTENT_CACHE_PATH=str(tmp_path)).stdout.split() for _ in range(2)]
    assert outputs == [["1", "3"], ["None", "None"]]
