"""The checks, with the most telling first."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

# So many shares of the test suite that each ends well within a check's time.
SUITE_SHARES = 16


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    function: str  # With its module's whole name.
    arguments: tuple[object, ...] = ()
    shares_process: bool = False  # With its neighbours that do, which spares the device's start.
    is_required: bool = False  # By all that follow.
    in_first_pass: bool = True
    seconds_allowed: float = 300


class Timing(NamedTuple):
    workload: str
    precision: str
    way: str


def _check(name: str, function: str, *arguments: object, shares_process: bool = False) -> Check:
    return Check(name, f"hardware.checks.{function}", arguments, shares_process)


def _values(name: str, function: str, *arguments: object) -> Check:
    return _check(name, function, *arguments, shares_process=True)


def _operators(*families: str) -> list[Check]:
    return [_values(f"operators: {family}", "operators.compare", family) for family in families]


def _training(precision: str, *models: str) -> list[Check]:
    return [_values(f"training: {model}, {precision}", "models.train", model, precision) for model in models]


def _speed(device: str, precision: str, *workloads: str) -> list[Check]:
    ways = ("xla", "eager", "inductor") if device == "CUDA" else ("xla",)
    return [
        _check(f"speed: {workload}, {precision}, {way}", "speed.time_step", Timing(workload, precision, way))
        for workload in workloads
        for way in ways
    ]


def timing_of(check: Check) -> Timing | None:
    return next((argument for argument in check.arguments if isinstance(argument, Timing)), None)


def checks_for(device: str, site: Path | None) -> list[Check]:
    """`site` has the package that was built for this, if one was."""
    first_pass = [
        dataclasses.replace(_values("start", "runtime.start", site and str(site)), is_required=True),
        _values("transfers", "runtime.transfers"),
        *_training("bfloat16", "gpt", "resnet"),
        *_training("float32", "gpt", "resnet"),
        *_operators("matmuls", "convolutions", "attention", "normalization", "elementwise", "indexing"),
        _values("errors", "runtime.errors"),
        _values("threads", "runtime.threads"),
        _values("buckets", "runtime.buckets"),
        *([_check("memory shared with PyTorch", "runtime.sharing_with_cuda")] if device == "CUDA" else []),
        _check("doctor", "runtime.doctor"),
        *_speed(device, "bfloat16", "gpt_large", "resnet_large"),
        _check("collectives", "several.collectives"),
        _check("SPMD", "several.spmd"),
        _check("a mesh of processes", "several.spmd_over_processes"),
        *_speed(device, "bfloat16", "llama", "mlp"),
    ]
    later = [
        _check("long sequences", "operators.compare", "long_attention"),
        _check("the vendor's kernel for long sequences", "large_models.vendors_attention"),
        _check("offloading", "large_models.offloaded_training"),
        _check("float8 and grouped products", "large_models.scaled_and_grouped_matmuls"),
        *(
            _values(f"kernels: {name}", "kernels.compare", name)
            for name in ("flash", "splash", "paged", "ragged", "gmm")
        ),
        _check("persistent cache", "runtime.persistent_cache"),
        *_training("bfloat16", "llama", "mlp"),
        *_training("float32", "llama", "mlp"),
        *_speed(device, "bfloat16", "gpt", "resnet", "distilgpt2", "bert", "vit", "convnext"),
        *_speed(device, "float32", "gpt_large", "resnet_large"),
        *(
            _check(f"test suite: share {share} of {SUITE_SHARES}", "suite.run_share", share, SUITE_SHARES)
            for share in range(1, SUITE_SHARES + 1)
        ),
    ]
    return first_pass + [dataclasses.replace(check, in_first_pass=False) for check in later]
