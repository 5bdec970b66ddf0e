import os
import signal
import subprocess
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from on_devices import assert_close, grid, on_devices, sharded, spec_for, spec_of
from on_ranks import on_ranks
from support import environment, python_command, run_python
from torch import nn

import torch_xla
import torch_xla.distributed.spmd as xs
from torch_xla.experimental.distributed_checkpoint import (
    CheckpointManager,
    SPMDLoadPlanner,
    SPMDSavePlanner,
    prime_optimizer,
)

WHOLE = torch.arange(35.0).reshape(5, 7)


@pytest.fixture(autouse=True)
def keep_the_sigterm_handler():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def state(value):
    return {"weight": torch.full((3,), float(value)).to("xla"), "note": value}


def restored(manager, step):
    target = state(-1)
    manager.restore(step, target)
    assert target["weight"].tolist() == [target["note"]] * 3
    return target["note"]


@pytest.mark.parametrize(
    "saved_as, chunks, loaded_as",
    [
        (("x", "y"), 8, ("y", "x")),
        (("y", None), 3, (None, ("x", "y"))),
        ((None, None), 1, ("x", None)),
        ((("y", "x"), None), 5, (None, None)),
    ],
)
@on_devices()
def test_a_checkpoint_loads_into_another_sharding(tmp_path, saved_as, chunks, loaded_as):
    writer = dcp.FileSystemWriter(tmp_path, thread_count=2)
    dcp.save({"a": [sharded(WHOLE, *saved_as)], "b": 3}, storage_writer=writer, planner=SPMDSavePlanner())
    assert len(dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata["a.0"].chunks) == chunks
    target = {"a": [sharded(torch.zeros(5, 7, requires_grad=True), *loaded_as)], "b": 0}
    dcp.load(target, checkpoint_id=tmp_path, planner=SPMDLoadPlanner())
    assert (spec_of(target["a"][0]), target["b"]) == (spec_for(*loaded_as), 3)
    assert_close(target["a"][0], WHOLE)


@on_devices()
def test_pytorchs_own_planners_work_too(tmp_path):
    dcp.save({"a": sharded(WHOLE, "x", "y")}, checkpoint_id=tmp_path)
    target = {"a": sharded(torch.zeros(5, 7), "y", None)}
    dcp.load(target, checkpoint_id=tmp_path)
    assert spec_of(target["a"]) == spec_for("y", None)
    assert_close(target["a"], WHOLE)


@pytest.mark.slow
@on_devices()
def test_a_checkpoint_loads_in_plain_pytorch(tmp_path):
    manager, tensor = CheckpointManager(tmp_path, 1), sharded(WHOLE.bfloat16(), "x", "y")
    manager.save(0, {"a": [tensor], "pair": (tensor, 1)})
    manager.save_async(1, {"a": [tensor], "pair": (tensor, 1)})
    manager.join()
    run_python(f"""
        import sys, torch, torch.distributed.checkpoint as dcp
        sys.modules["torch_xla"] = None
        for step in "01":
            state = {{"a": [torch.zeros(5, 7, dtype=torch.bfloat16)], "pair": None}}
            dcp.load(state, checkpoint_id={str(tmp_path)!r} + "/" + step)
            assert state["a"][0].flatten().tolist() == state["pair"][0].flatten().tolist() == list(range(35))
    """)


@on_devices()
def test_training_resumes_on_another_mesh(tmp_path):
    def start(*partition_spec):
        model = nn.Linear(6, 5).to("xla")
        xs.mark_sharding(model.weight, grid(), partition_spec)
        return model, torch.optim.AdamW(model.parameters(), lr=0.1)

    def step(model, optimizer):
        model(torch.ones(2, 6).to("xla")).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()

    (model, optimizer), (new_model, new_optimizer) = start("x", "y"), start(("y", "x"), None)
    manager = CheckpointManager(tmp_path, 1)
    step(model, optimizer)
    manager.save_async(1, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    step(model, optimizer)
    manager.restore(1, {"model": new_model, "optimizer": prime_optimizer(new_optimizer)})
    assert spec_of(new_optimizer.state[new_model.weight]["exp_avg"]) == spec_for(("y", "x"), None)
    step(new_model, new_optimizer)
    assert_close(new_model.weight, model.weight.cpu())


def test_priming_changes_no_parameter_gradient_or_existing_state(device):
    used, unused = (nn.Parameter(torch.ones(2, device=device)) for _ in range(2))
    optimizer = torch.optim.AdamW([used, unused], weight_decay=0.5)
    used.sum().backward()
    optimizer.step()
    before = used.tolist()
    prime_optimizer(optimizer)
    assert (used.tolist(), used.grad.tolist(), unused.tolist(), unused.grad) == (before, [1, 1], [1, 1], None)
    assert optimizer.state[used]["step"] == 1 and optimizer.state[unused]["exp_avg"].tolist() == [0, 0]


@pytest.mark.parametrize("folder", ["plain", "a [1] *é", "memory://"])
def test_the_manager_saves_at_its_interval_and_keeps_the_latest_saves(tmp_path, folder):
    path = folder + tmp_path.name if "://" in folder else tmp_path / folder
    manager = CheckpointManager(path, 10, max_to_keep=2)
    assert [manager.save(step, state(step)) for step in (0, 5, 10, 20)] == [True, False, True, True]
    assert manager.all_steps() == [10, 20]
    manager.save(10, state(11))
    manager = CheckpointManager(path, 10, max_to_keep=2)
    assert manager.save(3, state(3), force=True)
    assert [restored(manager, step) for step in manager.all_steps()] == [3, 11]
    assert "://" in folder or sorted(os.listdir(path)) == ["10", "3"]
    with pytest.raises(ValueError, match=r"no step 20; its steps are \[3, 10\]"):
        manager.restore(20, state(0))


def test_a_background_save_keeps_the_state_as_it_was(tmp_path):
    manager, may_write, save = CheckpointManager(tmp_path, 1), threading.Event(), dcp.save
    changing = {"device": torch.ones(2).to("xla"), "host": torch.ones(2), "list": [1]}
    with mock.patch.object(dcp, "save", lambda *args, **kwargs: may_write.wait(60) and save(*args, **kwargs)):
        assert manager.save_async(0, changing)
        changing["device"].zero_(), changing["host"].zero_(), changing["list"].clear()
        steps_meanwhile = manager.all_steps()
        may_write.set()
        manager.restore(0, changing)
    assert steps_meanwhile == []
    assert [changing["device"].tolist(), changing["host"].tolist(), changing["list"]] == [[1, 1], [1, 1], [1]]


def test_a_background_saves_failure_is_raised_once_and_loses_nothing(tmp_path):
    manager = CheckpointManager(tmp_path, 1, max_to_keep=1)
    manager.save(0, state(0))
    manager.save_async(1, {"function": lambda: None})
    with pytest.raises(dcp.CheckpointException, match="lambda"):
        manager.join()
    assert (manager.all_steps(), restored(manager, 0)) == ([0], 0)
    manager.save(1, state(1))
    assert manager.all_steps() == [1]


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2])
def test_a_save_that_is_killed_anywhere_leaves_a_whole_checkpoint(tmp_path, step):
    """Forks a saver for each change to the files, and kills it just before that change."""
    code = f"""
        import itertools, os, signal, sys, torch
        from torch_xla.experimental.distributed_checkpoint import CheckpointManager

        def state(value):
            return {{"a": torch.full((3,), value), "b": torch.full((3,), value)}}

        def die_at(number):
            changes = itertools.count()
            def hook(event, args):
                is_change = event in ("os.remove", "os.rename", "os.rmdir") or event == "open" and "w" in str(args[1])
                if is_change and next(changes) == number:
                    os.kill(os.getpid(), signal.SIGKILL)
            sys.addaudithook(hook)

        for number in itertools.count():
            manager = CheckpointManager({str(tmp_path)!r} + f"/{{number}}", 1, max_to_keep=1)
            manager.save(1, state(10))
            if (child := os.fork()) == 0:
                die_at(number)
                manager.save({step}, state(20))
                os._exit(0)
            status = os.waitpid(child, 0)[1]
            assert manager.all_steps(), number
            for step in manager.all_steps():
                manager.restore(step, loaded := state(0))
                assert loaded["a"].tolist() == loaded["b"].tolist() in ([10] * 3, [20] * 3)
            manager.save({step}, state(30))
            manager.restore({step}, loaded)
            assert (manager.all_steps(), loaded["a"].tolist()) == ([{step}], [30] * 3)
            if status == 0:
                break
        assert number > 5
    """
    run_python(code, OMP_NUM_THREADS="1")


def test_only_marked_folders_are_offered(tmp_path):
    manager = CheckpointManager(tmp_path, 1)
    for step in range(3):
        manager.save(step, state(step))
    (tmp_path / "0" / ".complete.json").write_text('{"vers')
    (tmp_path / "1" / ".complete.json").rename(tmp_path / "1" / ".manager_metadata")
    (tmp_path / "7").write_text("a file")
    assert (manager.all_steps(), restored(manager, 1)) == ([1, 2], 1)
    (tmp_path / "2" / ".complete.json").write_text('{"version": 2}')
    with pytest.raises(RuntimeError, match="not of version 1"):
        manager.all_steps()


def test_sigterm_makes_the_next_step_save(tmp_path):
    manager = CheckpointManager(tmp_path, 100)
    assert not manager.save(1, state(1))
    signal.raise_signal(signal.SIGTERM)
    assert manager.save(2, state(2)) and manager.reached_preemption(2)
    assert not manager.save(3, state(3))


@pytest.mark.slow
def test_sigterm_ends_the_process_again_once_the_manager_is_gone(tmp_path):
    code = f"""
        import signal
        from torch_xla.experimental.distributed_checkpoint import CheckpointManager
        CheckpointManager({str(tmp_path)!r}, 1)
        signal.raise_signal(signal.SIGTERM)
    """
    assert subprocess.run(python_command(code), env=environment()).returncode == -signal.SIGTERM


@pytest.mark.parametrize("name", ["save_interval", "max_to_keep", "max_pending_async", "num_of_threads"])
def test_a_negative_setting_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=name):
        CheckpointManager(tmp_path, **{"save_interval": 1, name: -1})


@on_ranks(slow_sizes=[2])
def test_ranks_save_together_when_one_is_preempted(rank, size, folder):
    import torch_xla.distributed.xla_backend  # noqa: F401

    dist.init_process_group("xla", init_method="xla://")
    manager = CheckpointManager(folder / "run", 100)
    if rank == 1:
        signal.raise_signal(signal.SIGTERM)
    assert manager.save_async(1, {f"rank{rank}": state(rank)})
    manager.restore(1, loaded := {"rank0": state(-1), "rank1": state(-1)})
    assert [each["weight"].tolist() for each in loaded.values()] == [[0] * 3, [1] * 3]
    dist.destroy_process_group()
