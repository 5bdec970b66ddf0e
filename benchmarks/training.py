"""Times a training step (forward, backward, AdamW) on the xla device against PyTorch's eager CPU kernels.

Each measurement has a process to itself, and the two sides take turns, because a shared machine's speed drifts.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from workloads import BUILDERS

WARM_UP_STEPS = 4
SECONDS_PER_BURST = 0.8


class Measurement(NamedTuple):
    step_seconds: float
    warm_up_seconds: float
    peak_megabytes: float


def measure(workload: str, device: str) -> Measurement:
    if device == "xla":
        import torch_xla
    torch.manual_seed(0)
    model, batch = BUILDERS[workload]()
    model.to(device)
    batch = tuple(tensor.to(device) for tensor in batch)
    # Eager gets its fastest optimizer, and the device its default.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True if device == "cpu" else None)

    def seconds_per_step(steps: int) -> float:
        start = time.perf_counter()
        for step in range(steps):
            optimizer.zero_grad()
            loss = model(*batch)
            loss.backward()
            optimizer.step()
            if device == "xla":
                torch_xla.sync(wait=step == steps - 1)
        return (time.perf_counter() - start) / steps

    warm_up = [seconds_per_step(1) for _ in range(WARM_UP_STEPS)]
    best = min(seconds_per_step(max(2, round(SECONDS_PER_BURST / warm_up[-1]))) for _ in range(4))
    return Measurement(best, sum(warm_up), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{'':12}{'eager ms':>10}{'xla ms':>10}{'time':>8}{'memory':>8}  first {WARM_UP_STEPS} steps")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for workload in options.workloads:
            runs = [
                pool.submit(measure, workload, device).result() for device in ("cpu", "xla") * options.rounds
            ]
            eager, xla = min(runs[::2]), min(runs[1::2])
            print(
                f"{workload:12}{eager.step_seconds * 1e3:10.1f}{xla.step_seconds * 1e3:10.1f}"
                f"{xla.step_seconds / eager.step_seconds:7.2f}x{xla.peak_megabytes / eager.peak_megabytes:7.2f}x"
                f"  {xla.warm_up_seconds:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
