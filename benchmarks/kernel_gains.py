"""What each of the CPU's kernels gains in a step that uses it: the time without it over the time with.

A gain may be smaller than a shared machine's drift. So the processes stay alive, and take many short turns.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from measuring import FIRST_STEPS, Job, Step, processor, seconds_per_step, settle, step_of

SECONDS_PER_TURN = 0.1

# Without `convolution`, `winograd`, `patches` and `depthwise` are off too.
KERNELS = {
    "gpt": ["matmul"],
    "resnet": ["convolution", "winograd", "patches"],
    "convnext": ["depthwise", "columns", "adam"],
    "llama": ["attention"],
    "moe": ["grouped_matmul"],
    "bert": ["layer_norm", "random_bits"],
    "token": ["few_rows", "few_queries", "replace_slices", "sums_of_squares", "argmax"],
}


class Times(NamedTuple):
    steady: float
    first: float


@functools.cache
def steady_step(workload: str, kernel_off: str) -> tuple[Step, int, float]:
    """The step, how many of it make a turn, and the seconds of the first few, which wait for the compiler."""
    os.environ["LAZULI_KERNELS_OFF"] = kernel_off
    os.environ["LAZULI_COMPILE"], os.environ["LAZULI_BACKGROUND_COMPILE"] = "always", "0"
    # Recording would take most of a decoding step.
    step = step_of(Job(workload, "captured", trains=False) if workload == "token" else Job(workload, "xla"))
    first = seconds_per_step(step, FIRST_STEPS)
    return step, max(2, round(SECONDS_PER_TURN / settle(step))), first


def take_turn(workload: str, kernel_off: str) -> Times:
    step, steps, first = steady_step(workload, kernel_off)
    return Times(seconds_per_step(step, steps), first)


def gains_in(workload: str, turns: int) -> list[Times]:
    """For each kernel, the median of its turns' ratios."""
    names = ["", *KERNELS[workload]]
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        rounds = [
            [process.submit(take_turn, workload, name).result() for name, process in processes.items()]
            for _ in range(turns)
        ]
    return [
        Times(
            statistics.median(times[i].steady / times[0].steady for times in rounds),
            rounds[0][i].first / rounds[0][0].first,
        )
        for i in range(1, len(names))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--turns", type=int, default=21)
    options = parser.parse_args()
    print(processor())
    for workload in options.workloads:
        for name, gain in zip(KERNELS[workload], gains_in(workload, options.turns), strict=True):
            print(
                f"{name:16}{workload:12}{gain.steady:.2f}x; {gain.first:.2f}x in the first steps", flush=True
            )


if __name__ == "__main__":
    main()
