"""What each of the CPU's kernels gains in a step that uses it: the time without it over the time with."""

import argparse

from measuring import Job, best_of, in_turns, processor

# Without `convolution`, the three that follow it are off too.
KERNELS = {
    "gpt": ["matmul", "layer_norm", "softmax", "adam"],
    "resnet": ["convolution", "winograd", "patches", "columns"],
    "convnext": ["depthwise"],
    "llama": ["attention"],
    "moe": ["grouped_matmul"],
    "bert": ["random_bits"],
    "token": ["few_rows", "few_queries", "replace_slices", "sums_of_squares", "argmax"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(processor())
    for workload in options.workloads:
        # Recording would take most of a decoding step.
        job = Job(workload, "captured", trains=False) if workload == "token" else Job(workload, "xla")
        jobs = [job._replace(settings={"LAZULI_KERNELS_OFF": name}) for name in ["", *KERNELS[workload]]]
        with_all, *others = map(best_of, in_turns(jobs, options.rounds))
        for name, without in zip(KERNELS[workload], others, strict=True):
            print(f"{name:16}{workload:12}{without.step_seconds / with_all.step_seconds:.2f}x", flush=True)


if __name__ == "__main__":
    main()
