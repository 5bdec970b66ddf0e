"""Measures the host's side: the cost of recording, how a flush scales, and how memory grows."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from workloads import mlp

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla.experimental.capture import capture


def recording_cost() -> None:
    def seconds_per_operator(device: str, repeats: int = 2000) -> float:
        a, b = torch.rand(3, 4).to(device), torch.rand(3, 4).to(device)
        start = time.perf_counter()
        for _ in range(repeats):
            (a * b + a).sin()
        # Nothing holds the results, so this only drops the records, which is part of their cost.
        torch_xla.sync()
        return (time.perf_counter() - start) / repeats / 3

    times = [seconds_per_operator(device) for device in ("cpu", "xla") * 30]
    eager, xla = min(times[::2]), min(times[1::2])
    print(f"recording (a*b+a).sin(): {xla * 1e6:.2f} us an operator, {xla / eager:.2f}x eager")


def captured_cost() -> None:
    def launcher(tensors: int, operators: int) -> Callable[[], object]:
        state = [torch.rand(4).to("xla") for _ in range(tensors)]

        def step() -> None:
            for _ in range(operators):
                state[0].mul_(state[1]).add_(state[2])
            torch._foreach_neg_(state)

        return capture(step)

    def seconds(launch: Callable[[], object]) -> float:
        """This thread's time, while the device is idle."""
        torch_xla.sync(wait=True)
        start = time.thread_time()
        launch()
        return time.thread_time() - start

    launchers = launcher(100, 50), launcher(100, 500), launcher(1100, 50)
    os.environ["LAZULI_COMPILE"] = "always"
    times = [seconds(launch) for launch in launchers * 100]
    del os.environ["LAZULI_COMPILE"]
    small, long, wide = (statistics.median(times[i::3]) for i in range(3))
    print(f"a captured step: {(wide - small) / 1000 * 1e6:.2f} us for each tensor that it updates; ", end="")
    print(f"{long / small:.2f}x the time with 900 more operators")


def flush_scaling() -> None:
    def seconds(operators: int) -> float:
        x, a = torch.rand(3, 4).to("xla"), torch.rand(3, 4).to("xla")
        start = time.perf_counter()
        for _ in range(operators // 3):
            x = (x * a + a).sin()
        torch_xla.sync(wait=True)
        return time.perf_counter() - start

    seconds(100)
    for label, setting in ("replayed", "auto"), ("compiling", "always"), ("once compiled", "always"):
        os.environ["LAZULI_COMPILE"] = setting
        short, long = seconds(10_000), seconds(100_000)
        print(f"a chain of 100,000 operators, {label}: {long:.2f} s, {long / short:.1f}x that of 10,000")
    del os.environ["LAZULI_COMPILE"]


def memory_growth() -> None:
    model, batch = mlp()
    model.to("xla")
    batch = tuple(tensor.to("xla") for tensor in batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def megabytes_after(steps: int) -> float:
        for _ in range(steps):
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()
            torch_xla.sync()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

    print(f"resident memory after 500 mlp steps: {megabytes_after(500):.1f} MB; ", end="")
    print(f"after 5,000 more: {megabytes_after(5000):.1f} MB")


def attention_memory() -> None:
    def megabytes(length: int) -> float:
        """What XLA allocates for the forward and backward pass together."""
        query, key, value = (torch.randn(1, 8, length, 64).to("xla").requires_grad_() for _ in range(3))
        met.clear_all()
        with torch_xla.step():
            result = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            result.square().sum().backward()
        _, allocated, _ = met.metric_data("ProgramMemory") or (0, 0.0, ())
        return allocated / 2**20

    short, long = megabytes(512), megabytes(4096)
    print(f"attention over 4,096 positions: {long:.0f} MB, {long / short:.1f}x that over 512")


if __name__ == "__main__":
    attention_memory()
    recording_cost()
    captured_cost()
    flush_scaling()
    memory_growth()
