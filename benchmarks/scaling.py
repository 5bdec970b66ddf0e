"""How a training step's time and memory grow with ten times the batch, the depth or the parameters."""

import argparse

from measuring import Job, best_of, in_turns, processor

# Each pair starts where the device, and not the host, takes a step's time.
CASES: dict[str, tuple[str, dict[str, int], dict[str, int]]] = {
    "batch": ("gpt", {"batch": 4}, {"batch": 40}),
    "depth": ("gpt", {"depth": 2}, {"depth": 20}),
    "parameters": ("gpt", {"batch": 4}, {"batch": 4, "width": 960}),
    "images": ("resnet", {"batch": 16}, {"batch": 160}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print(processor())
    print(f"{'':12}{'way':8}{'step ms':>26}{'peak MB':>26}{'steady MB':>26}")
    for case in options.cases:
        workload, *pair = CASES[case]
        jobs = [Job(workload, way, sizes=sizes) for way in ("eager", "xla") for sizes in pair]
        best = [best_of(runs) for runs in in_turns(jobs, options.rounds)]
        for job, small, large in zip(jobs[::2], best[::2], best[1::2], strict=True):
            figures = [(x.step_seconds * 1e3, x.peak_megabytes, x.steady_megabytes) for x in (small, large)]
            cells = (f"{a:.0f} to {b:.0f}, {b / a:.1f}x".rjust(26) for a, b in zip(*figures, strict=True))
            print(f"{case:12}{job.way:8}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
