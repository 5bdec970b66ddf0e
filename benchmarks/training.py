"""Times a training step (forward, backward, AdamW), or inference, on the xla device against PyTorch's own ways."""

import argparse
import math
import statistics
from pathlib import Path
from typing import Any

import torch
from measuring import (
    FIRST_STEPS,
    ONLY_AVX2,
    PYTORCHS_WAYS,
    WAYS,
    Job,
    Measurement,
    best_of,
    in_turns,
    processor,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from workloads import ALL_BUILDERS, BUILDERS

AUTOCAST = "-bf16"


def grouped_flops(x: torch.Size, y: torch.Size, *args: object, **kwargs: object) -> int:
    return 2 * math.prod(x) * y[-1]


def convolution_backward_flops(
    gradient: torch.Size, x: torch.Size, weight: torch.Size, *args: Any, **kwargs: object
) -> int:
    """PyTorch's formula takes no account of groups."""
    *_, is_transposed, _padding, _groups, wanted = args
    return 2 * math.prod(x if is_transposed else gradient) * math.prod(weight[1:]) * int(sum(wanted[:2]))


def flops_of(workload: str, trains: bool) -> int:
    """Those of its matmuls and convolutions in their direct form, with causal attention in full."""
    model, batch = ALL_BUILDERS[workload]()
    aten = torch.ops.aten
    formulas = {aten._grouped_mm: grouped_flops, aten.convolution_backward: convolution_backward_flops}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    # The counter does not see into the CPU's fused attention and LSTM.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), counter:
        loss = model(*batch)
        if trains:
            loss.backward()
    return counter.get_total_flops()


def peak_flops(device: str, settings: dict[str, str]) -> float:
    """The better of PyTorch's rate and the device's."""
    jobs = [Job("matmul", way, device, trains=False, settings=settings) for way in ("eager", "xla")]
    return flops_of("matmul", trains=False) / min(runs[0].step_seconds for runs in in_turns(jobs, 1))


def draw_chart(results: dict[str, dict[str, Measurement]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    axes = figure.subplots()
    ways = [way for way in next(iter(results.values())) if way != "cached"]
    for i, way in enumerate(ways):
        speeds = [runs[ways[0]].step_seconds / runs[way].step_seconds for runs in results.values()]
        places = [place + (i - (len(ways) - 1) / 2) * 0.8 / len(ways) for place in range(len(results))]
        axes.bar_label(axes.bar(places, speeds, 0.8 / len(ways), label=way), fmt="%.1f", fontsize=7)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel(f"Speed against {ways[0]}")
    figure.legend(loc="outside upper center", ncols=len(ways))
    figure.savefig(path)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=ALL_BUILDERS, default=list(BUILDERS))
    parser.add_argument(
        "--ways",
        nargs="+",
        choices=[*WAYS, *(way + AUTOCAST for way in WAYS)],
        default=["eager", "inductor", "xla"],
        help=f"cached has a persistent cache, captured uses `capture`, and {AUTOCAST} runs under autocast",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager", choices=["cpu", "cuda"], default="cpu", help="PJRT_DEVICE chooses for xla")
    parser.add_argument("--inference", action="store_true", help="the forward pass alone, under no_grad")
    parser.add_argument("--avx2", action="store_true", help="keeps every way from AVX-512")
    parser.add_argument("--chart", type=Path, help="a file to draw the speeds in")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    trains, settings = not options.inference, ONLY_AVX2 if options.avx2 else {}
    peak = peak_flops(options.eager, settings)
    print(f"{processor()}; a large matmul reaches {peak / 1e9:.0f} GFLOP/s")
    print(f"Speed is against PyTorch's best way, or else the first. Seconds are for {FIRST_STEPS} steps.")
    print(
        f"{'':12}{'way':14}{'step ms':>9}{'speed':>8}{'of peak':>9}"
        f"{'peak MB':>9}{'steady':>8}{'cold s':>8}{'warm s':>8}"
    )
    results: dict[str, dict[str, Measurement]] = {}
    speeds: dict[str, list[float]] = {way: [] for way in options.ways}
    for workload in options.workloads:
        flops = flops_of(workload, trains)
        jobs = [
            Job(
                workload,
                way.removesuffix(AUTOCAST),
                options.eager,
                trains,
                way.endswith(AUTOCAST),
                settings=settings,
            )
            for way in options.ways
        ]
        rounds = dict(zip(options.ways, in_turns(jobs, options.rounds), strict=True))
        best = results[workload] = {way: best_of(runs) for way, runs in rounds.items()}
        rivals = [way for way in best if way.removesuffix(AUTOCAST) in PYTORCHS_WAYS] or options.ways[:1]
        for way, run in best.items():
            speeds[way].append(min(best[rival].step_seconds for rival in rivals) / run.step_seconds)
            print(
                f"{workload:12}{way:14}{run.step_seconds * 1e3:9.2f}{speeds[way][-1]:7.2f}x"
                f"{flops / run.step_seconds / peak:9.0%}{run.peak_megabytes:9.0f}{run.steady_megabytes:8.0f}"
                f"{rounds[way][0].first_steps_seconds:8.2f}{rounds[way][-1].first_steps_seconds:8.2f}",
                flush=True,
            )
    print(
        "Geometric means:",
        ", ".join(f"{way} {statistics.geometric_mean(x):.2f}x" for way, x in speeds.items()),
    )
    if options.chart:
        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
