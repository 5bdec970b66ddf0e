"""Times a data-parallel training step on several devices against the same step on one, taking turns."""

import argparse

from measuring import Job, best_of, in_turns, processor
from workloads import BUILDERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=BUILDERS, default=["gpt"])
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(processor())
    sharded = {"CPU_NUM_DEVICES": str(options.devices), "XLA_USE_SPMD": "1"}
    for workload in options.workloads:
        jobs = [Job(workload, "xla"), Job(workload, "xla", settings=sharded)]
        one, several = (best_of(runs).step_seconds for runs in in_turns(jobs, options.rounds))
        print(
            f"{workload} on {options.devices} devices: {several * 1e3:.1f} ms, {several / one:.2f}x one device's",
            flush=True,
        )


if __name__ == "__main__":
    main()
