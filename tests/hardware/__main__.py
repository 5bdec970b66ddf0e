"""Checks a device's values against PyTorch's CPU, times it, and writes a report. Each run goes on from the last."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from hardware import ROOT, building, report
from hardware.plan import Check, checks_for
from hardware.results import Results, Verdict, fingerprint
from hardware.worker import Worker


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m hardware", description=__doc__)
    parser.add_argument("device", type=str.upper, help="a value of PJRT_DEVICE, such as CUDA or TPU")
    parser.add_argument("--minutes", type=float, default=9, help="when this run stops (default: 9)")
    parser.add_argument(
        "--only", nargs="+", metavar="TEXT", help="run, even again, checks whose names have one"
    )
    parser.add_argument(
        "--installed", action="store_true", help="build nothing, and check the installed torch_xla"
    )
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "build" / "hardware", help="for the build and report"
    )
    options = parser.parse_args()
    if not 0 < options.minutes < float("inf"):
        parser.error("--minutes must be a positive number")
    if not options.device.isidentifier():
        parser.error(f"{options.device!r} is not a type of device")
    return options


def environment_for(device: str, site: Path | None) -> dict[str, str]:
    path = [site, ROOT / "tests", ROOT / "benchmarks", os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in path if folder),
        "PJRT_DEVICE": device,
        "LAZULI_COMPILE": "always",  # A replay would check PyTorch, and not the device.
        "LAZULI_BUCKETS": "never",  # But for the check of that.
        "HF_HUB_OFFLINE": "1",
    }


def run_checks(checks: Iterable[Check], worker: Worker, results: Results, deadline: float) -> None:
    for check in checks:
        print(f"{check.name:56}", end="", flush=True)
        if (result := worker.run(check, deadline)) is None:
            print("left for the next run")
            return
        results.add(check.name, result)
        print(f"{result.verdict:8}{result.seconds:4.0f} s  {result.summary}", flush=True)
        if check.is_required and result.verdict == Verdict.FAILED:
            return


def main() -> int:
    options = parse_arguments()
    deadline = time.monotonic() + 60 * options.minutes
    folder = options.folder.resolve()
    try:
        site = None if options.installed else building.build(folder, deadline)
    except building.BuildError as error:
        print(error, file=sys.stderr)
        return 1
    except TimeoutError:
        print("The build is not finished. Run this again to go on.")
        return 0

    checks = checks_for(options.device, site)
    results = Results(folder / f"{options.device.lower()}-results.json", fingerprint())
    if options.only:
        chosen = [check for check in checks if any(text in check.name for text in options.only)]
        if not chosen:
            print(f"No check's name has any of {options.only}. The report lists the names.", file=sys.stderr)
            return 2
    else:
        chosen = [check for check in checks if check.name not in results]
    chosen = [
        check for check in checks if check in chosen or (check.is_required and not results.passed(check.name))
    ]

    path = folder / f"{options.device.lower()}-report.md"
    try:
        with contextlib.closing(Worker(environment_for(options.device, site))) as worker:
            run_checks(chosen, worker, results, deadline)
    finally:
        path.write_text(report.render(options.device, checks, results))
    print(f"\n{report.summary(checks, results)}\nThe report is {path}")
    return int(any(result.verdict == Verdict.FAILED for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
