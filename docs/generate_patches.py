"""Writes patches.md from the table of patches: python docs/generate_patches.py"""

from collections.abc import Iterable
from pathlib import Path

from torch_xla._internal.base.milestones import Milestone
from torch_xla._internal.patches.table import OPT_INS, PATCHES

PAGE = Path(__file__).with_name("patches.md")
INTRODUCTION = """\
# Patches

<!-- Written by docs/generate_patches.py. -->

PyTorch's Python side knows a fixed set of devices, so Lazuli changes it in the places below, and in no others. Each
change waits until it is needed. Those made at the import pass on every call that is not about the `xla` device, so a
job that imports `torch_xla` and stays on the CPU or on CUDA runs as it would without the import. Accelerate,
Transformers and PEFT are changed only if the job imports them.

The extension also registers with PyTorch as any device does: kernels under the device's own dispatch keys, an
allocator, a device guard and hooks. Lazuli's own operators are in the namespaces `xla` and `lazuli`.
"""


def names(targets: Iterable[str]) -> str:
    return ", ".join(f"`{target if '::' in target else target.replace(':', '.')}`" for target in targets)


def page() -> str:
    lines = [INTRODUCTION]
    for milestone in Milestone:
        lines += [f"## At {milestone.value}", "", "| What | Why | Versions |", "| --- | --- | --- |"]
        patches = [patch for patch in PATCHES if patch.when is milestone]
        lines += [f"| {names(each.targets)} | {each.why} | {each.versions.description} |" for each in patches]
        lines.append("")
    lines += [
        "## At the import of a module that is for it",
        "",
        "`import torch_xla` imports these too.",
        "",
        "| Module | What | Why |",
        "| --- | --- | --- |",
    ]
    lines += [f"| `{each.module}` | {names(each.targets)} | {each.why} |" for each in OPT_INS]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
