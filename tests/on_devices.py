"""Tests whose bodies run in SPMD mode, which a process cannot leave. They share a process for each device count."""

import functools
import importlib
import multiprocessing
import os
import traceback

import plugin_under_test
import pytest
import torch

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs

_TIMEOUT = 600
_workers = {}


def on_devices(count=8):
    """Runs the test in the process with that many devices. Its arguments are pickled."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            failure = _ask(count, (body.__module__, body.__name__, arguments))
            if failure:
                pytest.fail(failure, pytrace=False)

        return pytest.mark.xdist_group(f"spmd-{count}")(test)

    return decorate


def grid():
    return xs.Mesh(range(8), (2, 4), ("x", "y"))


def sharded(tensor, *partition_spec):
    """A copy on the device, split over `grid()`."""
    on_device = tensor.detach().to("xla").requires_grad_(tensor.requires_grad)
    xs.mark_sharding(on_device, grid(), partition_spec)
    return on_device


def spec_of(tensor):
    return torch_xla._XLAC._get_xla_sharding_spec(tensor)


def spec_for(*partition_spec):
    return str(grid().get_op_sharding(partition_spec))


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(actual.cpu(), expected, **tolerances)


def _ask(count, request):
    if count not in _workers:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        _workers[count] = context.Process(target=_serve, args=(count, theirs), daemon=True), ours
        _workers[count][0].start()
        theirs.close()
    process, pipe = _workers[count]
    try:
        pipe.send(request)
        if pipe.poll(_TIMEOUT):
            return pipe.recv()
        process.kill()
    except (EOFError, ConnectionError):
        pass
    del _workers[count]
    process.join()
    return f"the process hung or died, and ended with {process.exitcode}"


def _serve(count, pipe):
    os.environ.update(CPU_NUM_DEVICES=str(count), LAZULI_COMPILE="auto")
    os.environ.update(plugin_under_test.settings(device_count=count))
    torch_xla.runtime.use_spmd()
    torch.set_num_threads(1)
    while True:
        module, name, arguments = pipe.recv()
        torch.manual_seed(0)
        met.clear_all()
        xs.set_global_mesh(None)
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            torch_xla.sync(wait=True)
        except BaseException as error:
            pipe.send("".join(traceback.format_exception(error)))
        else:
            pipe.send(None)
