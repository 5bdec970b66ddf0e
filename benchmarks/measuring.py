"""Measures one way of running one workload.

Each measurement has a process to itself, and the ways take turns, because a shared machine's speed drifts.
"""

import contextlib
import functools
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from workloads import ALL_BUILDERS, FROM_TRANSFORMERS

# `cached` has a persistent cache, and `captured` runs the step through `capture`.
WAYS = ["eager", "inductor", "xla", "cached", "captured"]
PYTORCHS_WAYS = WAYS[:2]
FIRST_STEPS = 4
SECONDS_PER_BURST = 0.5

Step = Callable[[], torch.Tensor]

ONLY_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


class Job(NamedTuple):
    """`device` is PyTorch's own, for its ways. `sizes` go to the workload's builder, and `settings` to the process."""

    workload: str
    way: str
    device: str = "cpu"
    trains: bool = True
    autocast: bool = False
    sizes: Mapping[str, Any] = {}
    settings: Mapping[str, str] = {}


class Measurement(NamedTuple):
    """Memory is the peak growth over the imported, idle process: in the whole run, and in its steady steps."""

    step_seconds: float
    first_steps_seconds: float
    peak_megabytes: float
    steady_megabytes: float


def processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {found[1] if found else 'an unknown processor'}"


def _take_peak_megabytes() -> float:
    """The most that was resident since the last call."""
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    with contextlib.suppress(OSError):  # A sandbox may lack either.
        Path("/proc/self/clear_refs").write_text("5")
    return int(found[1]) / 1024 if found else 0


def _import_all(job: Job) -> None:
    """Optimizers import Dynamo, and Transformers imports a model's code when it is first named."""
    importlib.import_module("torch._dynamo")
    if job.way not in PYTORCHS_WAYS:
        importlib.import_module("torch_xla")
    if job.workload in FROM_TRANSFORMERS:
        importlib.import_module("transformers.models.llama.modeling_llama")


def _shard_batch(batch: Sequence[torch.Tensor]) -> None:
    import torch_xla.distributed.spmd as xs

    for tensor in batch:
        xs.mark_sharding(tensor, xs.get_1d_mesh("data"), ("data", *[None] * (tensor.dim() - 1)))


def step_of(job: Job) -> Step:
    _import_all(job)
    torch.backends.cudnn.allow_tf32 = False  # The xla device computes in full float32 too.
    torch.manual_seed(0)
    workload = ALL_BUILDERS[job.workload](**job.sizes)
    device = job.device if job.way in PYTORCHS_WAYS else "xla"
    model = workload[0].to(device).train(job.trains)
    batch = tuple(tensor.to(device) for tensor in workload[1])
    forward: Callable[..., torch.Tensor] = model
    if job.way == "inductor":
        forward = torch.compile(model, options={"freezing": not job.trains})
    # PyTorch gets its fastest optimizer, and the device its default.
    fused = None if job.way in ("xla", "cached") else True
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-4, fused=fused)

    def step(*batch: torch.Tensor) -> torch.Tensor:
        if job.trains:
            optimizer.zero_grad()
        with torch.set_grad_enabled(job.trains), torch.autocast(device, torch.bfloat16, job.autocast):
            loss = forward(*batch)
        if job.trains:
            loss.backward()
            optimizer.step()
        return loss

    if device != "xla":
        return functools.partial(step, *batch)

    import torch_xla
    from torch_xla.experimental.capture import capture

    def marked() -> torch.Tensor:
        loss = step(*batch)
        torch_xla.sync()
        return loss

    if torch_xla.runtime.is_spmd():
        _shard_batch(batch)
    return functools.partial(capture(step), *batch) if job.way == "captured" else marked


def _replays() -> int:
    torch_xla = sys.modules.get("torch_xla")
    return (torch_xla and torch_xla.debug.metrics.counter_value("Replay")) or 0


def seconds_per_step(step: Step, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        loss = step()
    loss.item()
    return (time.perf_counter() - start) / steps


def settle(step: Step) -> float:
    """Steps are replayed while their program compiles. Returns a step's seconds once that is over."""
    replays, latest = -1, 0.0
    while replays != (replays := _replays()):
        latest = seconds_per_step(step, 2)
    return latest


def measure(job: Job) -> Measurement:
    """In this process."""
    _import_all(job)
    _take_peak_megabytes()
    idle = _take_peak_megabytes()
    step = step_of(job)
    first = sum(seconds_per_step(step, 1) for _ in range(FIRST_STEPS))
    latest = settle(step)
    peak = _take_peak_megabytes()
    best = min(seconds_per_step(step, max(2, round(SECONDS_PER_BURST / latest))) for _ in range(3))
    steady = _take_peak_megabytes()
    return Measurement(best, first, max(peak, steady) - idle, steady - idle)


def _measure_apart(job: Job, caches: str) -> Measurement:
    settings = {"TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor", **job.settings}
    if job.way == "cached":
        settings["XLA_PERSISTENT_CACHE_PATH"] = f"{caches}/xla"
    command = [sys.executable, __file__, json.dumps(job)]
    printed = subprocess.run(
        command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=True
    )
    return Measurement(*json.loads(printed.stdout.splitlines()[-1]))


def in_turns(jobs: Sequence[Job], rounds: int) -> Iterator[list[Measurement]]:
    """The rounds of each job. Compile caches are empty in the first, and warm in the others."""
    with tempfile.TemporaryDirectory() as caches:
        runs = [_measure_apart(job, caches) for _ in range(rounds) for job in jobs]
    return (runs[i :: len(jobs)] for i in range(len(jobs)))


def best_of(runs: Sequence[Measurement]) -> Measurement:
    return Measurement(*map(min, zip(*runs, strict=True)))


if __name__ == "__main__":
    print(json.dumps(measure(Job(*json.loads(sys.argv[1])))))
