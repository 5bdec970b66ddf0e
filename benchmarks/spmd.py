"""Times a data-parallel training step on several devices against the same step on one, taking turns."""

import argparse
import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from training import Job, measure
from workloads import BUILDERS, Workload

import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr


def with_sharded_batch(build: Callable[[], Workload]) -> Workload:
    model, batch = build()
    batch = tuple(tensor.to("xla") for tensor in batch)
    for tensor in batch:
        xs.mark_sharding(tensor, xs.get_1d_mesh("data"), ("data", *[None] * (tensor.dim() - 1)))
    return model, batch


def step_seconds(workload: str, devices: int, with_kernels: bool) -> float:
    """Needs a process of its own, since the number of devices is fixed at the start."""
    os.environ.update(CPU_NUM_DEVICES=str(devices), LAZULI_KERNELS=str(int(with_kernels)))
    if devices > 1:
        xr.use_spmd()
        BUILDERS[workload] = functools.partial(with_sharded_batch, BUILDERS[workload])
    return measure(Job(workload, "xla")).step_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=BUILDERS, default=["gpt"])
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for workload in options.workloads:
            ways = [(1, True), (1, False), (options.devices, True)] * options.rounds
            runs = [pool.submit(step_seconds, workload, *way).result() for way in ways]
            one, plain, several = (min(runs[i::3]) for i in range(3))
            print(
                f"{workload} step, data-parallel on {options.devices} devices: {several * 1e3:.1f} ms, "
                f"{several / one:.2f}x one device's, {several / plain:.2f}x one device's without kernels",
                flush=True,
            )


if __name__ == "__main__":
    main()
