"""Tests whose bodies run on several ranks. Those of one file and one size share a launch, which costs seconds."""

import importlib.util
import inspect
import subprocess
import sys
import tempfile
from pathlib import Path

import plugin_under_test
import pytest
import torch
from support import environment

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.distributed.xla_multiprocessing as xmp

_passed = set()


def on_ranks(*sizes, slow_sizes=()):
    """Makes a test of `body(rank, size)`, or of `body(rank, size, folder)` with a folder that the ranks share."""

    def decorate(body):
        def test(request, size):
            _run_from(request, body, size)

        group = pytest.mark.xdist_group
        cases = [pytest.param(size, marks=group(f"{body.__module__}-{size}")) for size in sizes]
        cases += [
            pytest.param(size, marks=[group(f"{body.__module__}-{size}"), pytest.mark.slow])
            for size in slow_sizes
        ]
        test.body = body
        return pytest.mark.parametrize("size", cases)(test)

    return decorate


def _run_from(request, body, size):
    """Runs this test and its selected successors, up to the first that fails."""
    if (body, size) in _passed:
        return
    items = request.session.items
    later = [
        item.function.body
        for item in items[items.index(request.node) :]
        if item.path == request.path
        and hasattr(item.function, "body")
        and item.callspec.params["size"] == size
        and not any(mark.args[0] for mark in item.iter_markers("skipif"))
    ]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            __file__,
            request.path,
            str(size),
            folder,
            *(each.__name__ for each in later),
        ]
        settings = environment(LAZULI_COLLECTIVE_TIMEOUT="300", LAZULI_FALLBACK="silent")
        done = subprocess.run(command, env=settings, capture_output=True, text=True)
        finished = [
            each for each in later if len(list(Path(folder).glob(f"{each.__name__}.passed-*"))) == size
        ]
    if done.returncode == 0 or finished != later:  # Otherwise it was the exit that failed.
        _passed.update((each, size) for each in finished)
    assert (body, size) in _passed, done.stdout + done.stderr


def _run_bodies(rank, size, folder, bodies):
    assert (torch_xla.runtime.world_size(), torch_xla.runtime.global_ordinal()) == (size, rank)
    plugin_under_test.prepare_rank(rank)
    for body in bodies:
        torch.manual_seed(0)
        met.clear_all()
        body(*(rank, size, folder)[: len(inspect.signature(body).parameters)])
        torch_xla.sync(wait=True)
        (folder / f"{body.__name__}.passed-{rank}").touch()


def _main(path, size, folder, *names):
    spec = importlib.util.spec_from_file_location("tests_on_ranks", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    bodies = [getattr(module, name).body for name in names]
    xmp.spawn(_run_bodies, (int(size), Path(folder), bodies), nprocs=int(size), start_method="fork")


if __name__ == "__main__":
    _main(*sys.argv[1:])
