"""What many tests share."""

import concurrent.futures
import itertools
import os
import socket
import subprocess
import sys
import textwrap

import plugin_under_test
import torch
from torch.utils._pytree import tree_map_only

import torch_xla
import torch_xla.debug.metrics as met


def to_device(data):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(torch_xla.device()), data)


def to_cpu(data):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, data)


def assert_same_as_cpu(function, *args, **tolerances):
    """Calls the function on the CPU's tensors and on copies on the device, where it must not fall back."""
    actual = to_cpu(function(*to_device(args)))
    assert met.executed_fallback_ops() == []
    torch.testing.assert_close(actual, function(*args), equal_nan=True, **tolerances)


def compiles():
    return met.counter_value("UncachedCompile") or 0


def samples(metric):
    return (met.metric_data(metric) or [0])[0]


def executions():
    return samples("ExecuteTime")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def python_command(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def environment(**settings):
    """That of a user who has set nothing but these, and the plugin under test if these choose none."""
    if not settings.keys() & {"PJRT_DEVICE", "PJRT_LIBRARY_PATH", "LAZULI_EMULATE_TPU"}:
        chosen = plugin_under_test.settings(settings.get("CPU_NUM_DEVICES", 1))
        settings = {"PJRT_DEVICE": "CPU"} | chosen | settings
    ours = ("PJRT_", "CPU_NUM_DEVICES", "LAZULI_", "XLA_")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | settings


def run_python(code, **settings):
    """Runs a program, which must succeed, in a fresh process with these environment variables."""
    done = subprocess.run(
        python_command(code), env=environment(**settings), capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def replays():
    return met.counter_value("Replay") or 0


_unused_lengths = itertools.count(1)


def make_graph_new():
    """Records a result that no earlier graph had. Hold it until the flush."""
    return torch.ones(next(_unused_lengths), dtype=torch.int8, device="xla")


def in_new_thread(function):
    """Markers are remembered by thread, so this gives a loop that has never had one."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def pretend_to_install(folder, name, version, *files):
    """A package's metadata, and these files of it, empty."""
    metadata = folder / f"{name.replace('-', '_')}-{version}.dist-info" / "METADATA"
    for path in metadata, *(folder / each for each in files):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    metadata.write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
