"""Prints what a bug report needs, and checks the chosen device: `python -m torch_xla.doctor`.

The report has versions, the machine's accelerators and driver, settings, plugins and devices. The exit status is 1 if
the chosen device does not start or one of its checks fails.
"""

import argparse
import copy
import difflib
import os
import platform
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

import torch_xla
from torch_xla import _XLAC, runtime
from torch_xla._build_info import TORCH_VERSION
from torch_xla._internal.base import settings
from torch_xla._internal.checkup import cpu, cuda, packages, tpu
from torch_xla._internal.plugins import registry, starting
from torch_xla.debug import metrics

_PREFIXES = ("PJRT_", "XLA_", "LAZULI_", "PT_XLA_", "TPU_", "LIBTPU_", "NCCL_", "CUDA_VISIBLE_DEVICES")
# The report is meant to be pasted in public.
_SECRET = re.compile("token|secret|password|credential|key", re.IGNORECASE)

Rows = Iterable[tuple[str, object]]


def _versions() -> Rows:
    yield "Lazuli", f"{torch_xla.__version__}, built for torch {TORCH_VERSION}"
    yield (
        "torch",
        f"{torch.__version__}, "
        + (f"with CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"),
    )
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "installed in", Path(torch_xla.__file__).parent
    yield from packages.rows()


def _hardware() -> Rows:
    """What keeps an accelerator from being used is a failure only if that accelerator was asked for."""
    for device_type, rows in ("CPU", cpu.rows), ("CUDA", cuda.rows), ("TPU", tpu.rows):
        for name, text in rows():
            yield (
                name,
                text if device_type == registry.requested_type() else text.replace("FAILED", "WARNING"),
            )


def _settings() -> Rows:
    """Each of ours as it is understood, and the variables that plugins may read."""
    table = {setting.name: setting for setting in settings.table()}
    for name, text in sorted(os.environ.items()):
        if not (name in table or name.startswith(_PREFIXES)):
            continue
        if _SECRET.search(name + text):
            yield name, "(hidden)"
        elif name in table:
            try:
                yield name, table[name].read()
            except ValueError as error:
                yield name, f"FAILED: {error}"
        elif name.startswith("LAZULI_"):
            guess = "".join(f"; {close}?" for close in difflib.get_close_matches(name, table, n=1))
            yield name, f"{text} (no such setting{guess})"
        else:
            yield name, text


def _plugins() -> Rows:
    for device_type in registry.known_types():
        try:
            yield device_type, starting.library_of(device_type)
        except Exception as error:
            yield device_type, error


def _devices() -> Rows:
    yield from _XLAC.describe_plugin().items()
    for index in range(_XLAC.device_count()):
        limit = _XLAC.memory_use(index)[2]
        memory = f", {limit / 2**30:.1f} GiB" if limit < sys.maxsize else ""
        yield f"xla:{index}", _XLAC.device_kind(index) + memory


def _compare(function: Callable[..., object], *inputs: Tensor, tolerance: float = 0) -> None:
    actual = function(*(tensor.to("xla") for tensor in inputs))
    torch.testing.assert_close(
        actual, function(*inputs), rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False
    )


def _transfers() -> None:
    for dtype in (
        torch.bool,
        torch.uint8,
        torch.int32,
        torch.int64,
        torch.bfloat16,
        torch.float16,
        torch.float32,
    ):
        _compare(lambda x: x, torch.arange(24).reshape(2, 3, 4).to(dtype))


def _matmuls() -> None:
    _compare(torch.matmul, torch.randn(16, 64), torch.randn(64, 8), tolerance=1e-4)
    _compare(torch.conv2d, torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3), tolerance=1e-4)


def _writes_through_views() -> None:
    def write(x: Tensor) -> Tensor:
        y = x * 2
        y.t()[1:3] += y[:, :2].t().flip(0)
        return y

    _compare(write, torch.arange(12.0).reshape(3, 4))


def _nan() -> None:
    _compare(lambda x: (x.relu(), x.amax(), torch.maximum(x, x.flip(0))), torch.tensor([1, torch.nan, -2, 3]))


def _rounding() -> None:
    _compare(lambda x: (x * x).float() - 1, torch.tensor([1.0078125, 1.1015625], dtype=torch.bfloat16))


def _random_numbers() -> None:
    def sample_once() -> Tensor:
        torch_xla.manual_seed(1)
        return torch.rand(4096, device="xla").cpu()

    sample = sample_once()
    if not (torch.equal(sample, sample_once()) and abs(sample.mean() - 0.5) < 0.03 and sample.std() > 0.25):
        raise AssertionError("the numbers are not uniform, or a seed does not repeat them")


def _bad_index() -> None:
    try:
        torch.ones(3, device="xla")[torch.tensor([5], device="xla")].cpu()
    except IndexError:
        return
    raise AssertionError("an index that is out of range raised nothing")


def _training() -> None:
    initial = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))

    def train(inputs: Tensor, labels: Tensor) -> list[Tensor]:
        model = copy.deepcopy(initial).to(inputs.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            torch_xla.sync()
        return [parameter.detach() for parameter in model.parameters()]

    _compare(train, torch.randn(32, 8), torch.randint(4, (32,)), tolerance=1e-4)


_CHECKS = {
    "transfers": _transfers,
    "matmuls and convolutions": _matmuls,
    "writes through views": _writes_through_views,
    "NaN": _nan,
    "bfloat16 rounding": _rounding,
    "random numbers": _random_numbers,
    "an index out of range": _bad_index,
    "three training steps": _training,
}


def _outcome(check: Callable[[], None]) -> str:
    torch.manual_seed(0)
    metrics.clear_all()
    try:
        check()
    except Exception as error:
        return f"FAILED: {error}"
    fallbacks = metrics.executed_fallback_ops()
    return f"FAILED: {', '.join(fallbacks)} ran on PyTorch's CPU kernels" if fallbacks else "ok"


def _print_row(name: str, value: object) -> None:
    # At once, so that a plugin that crashes leaves the lines before it.
    print(f"  {name:27} {' '.join(str(value).split())}", flush=True)


def _print_section(title: str, rows: Rows) -> None:
    print(title, flush=True)
    for name, value in rows:
        _print_row(name, value)


def main() -> int:
    """Prints the report, and returns the exit status."""
    argparse.ArgumentParser("python -m torch_xla.doctor", description=__doc__).parse_args()
    _print_section("Versions", _versions())
    try:
        _print_section("Hardware", _hardware())
    except ValueError as error:  # A bad setting, which must not hide the rest.
        _print_row("settings", f"FAILED: {error}")
    _print_section("Settings", list(_settings()) or [("none", "")])
    _print_section("Plugins", _plugins())
    os.environ["LAZULI_COMPILE"] = "always"  # A replay would check PyTorch, and not the plugin.
    try:
        _print_section(f"Device type {runtime.device_type()}", _devices())
    except Exception as error:
        _print_row("start", f"FAILED: {error}")
        return 1
    print("Checks against PyTorch's CPU results")
    failures = 0
    for name, check in _CHECKS.items():
        _print_row(name, outcome := _outcome(check))
        failures += outcome != "ok"
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
