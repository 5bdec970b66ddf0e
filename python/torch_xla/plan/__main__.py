"""Compiles a training script's step for GPUs that are absent, and prints what it would need.

The script runs until it has taken a few steps. Nothing is computed, so a number that it reads from the device is 0.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path

from torch_xla import _XLAC
from torch_xla._internal.planning import scripts
from torch_xla._internal.planning.cuda.models import GPUS
from torch_xla._internal.planning.recording import Hardware
from torch_xla._internal.planning.report import StepPlan


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torch_xla.plan", description=__doc__)
    parser.add_argument("--target", default="h100", help=f"one of {', '.join(GPUS)}; by default h100")
    parser.add_argument("--devices", type=int, default=1, help="the number of replicas; by default 1")
    parser.add_argument("--spmd", action="store_true", help="the devices are one mesh, and not replicas")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument("script", type=lambda text: Path(os.path.expanduser(text)))
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    return parser


def _as_json(plan: StepPlan) -> str:
    derived = {name: getattr(plan, name) for name in ("bytes_per_device", "fits", "estimated_seconds")}
    collectives = {name: each._asdict() for name, each in plan.collectives.items()}
    return json.dumps(dataclasses.asdict(plan) | derived | {"collectives": collectives}, indent=2)


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if not options.script.is_file():
        parser.error(f"{options.script} is not a file")
    is_spmd = options.spmd or _XLAC.is_spmd()
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(options.devices if is_spmd else 1))
    try:
        hardware = Hardware.of(options.target, options.devices, is_spmd)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    print(
        f"Recording {options.script}. Nothing is computed, so the numbers that it reads are 0.",
        file=sys.stderr,
    )
    try:
        with contextlib.redirect_stdout(sys.stderr):
            programs = scripts.steady_programs(options.script, options.arguments, hardware)
    except scripts.NoSteadyStep as error:
        sys.exit(str(error))
    if is_spmd and not _XLAC.is_spmd():
        parser.error(f"--spmd is given, but {options.script} never calls use_spmd()")
    plan = hardware.plan(programs)
    print(_as_json(plan) if options.json else plan)


if __name__ == "__main__":
    main()
