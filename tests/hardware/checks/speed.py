"""Times a training step with the benchmark's own code. Each way has a process, and so the device, to itself."""

import importlib.util

import measuring
import torch
import workloads

from hardware.plan import Timing
from hardware.results import Result, Skip


def time_step(timing: Timing) -> Result:
    # Not `comparing.need`: PyTorch's own ways are timed without torch_xla in the process.
    if timing.workload in workloads.FROM_TRANSFORMERS and importlib.util.find_spec("transformers") is None:
        raise Skip("needs transformers")
    if timing.way != "xla" and not torch.cuda.is_available():
        raise Skip("needs a CUDA build of PyTorch")
    found = measuring.measure(
        measuring.Job(timing.workload, timing.way, "cuda", autocast=timing.precision == "bfloat16")
    )
    milliseconds = found.step_seconds * 1e3
    return Result(
        summary=f"{milliseconds:.2f} ms a step, after {found.first_steps_seconds:.1f} s for the first steps",
        figures={"step_ms": milliseconds},
    )
