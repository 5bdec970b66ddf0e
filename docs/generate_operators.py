"""Rewrites the lists at the end of operators.md from the registry: python docs/generate_operators.py"""

import textwrap
from collections import defaultdict
from pathlib import Path

import torch

from torch_xla import _XLAC
from torch_xla._internal.attention import varlen
from torch_xla._internal.ops import decompositions, grouped_matmul

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- The rest is written by docs/generate_operators.py. -->"

HEADINGS = ["Lowered", "Metadata and transfers", "Decomposed", "Run on the CPU"]
IN_PYTHON = {grouped_matmul.OPERATOR, *varlen.KERNELS, varlen.IN_PLACE, "aten::linalg_pinv.atol_rtol_tensor"}
LOWERED_AS_OUR_OWN = "aten::_weight_int4pack_mm_for_cpu"


def _heading(overload: str, lowered: set[str]) -> str | None:
    """None for an operator that PyTorch composes from others before a backend sees it."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if overload in lowered or overload == LOWERED_AS_OUR_OWN:
        return HEADINGS[0]
    if overload in IN_PYTHON:
        return HEADINGS[2]
    if has_kernel(overload, "CompositeImplicitAutograd"):
        return None
    if has_kernel(overload, "XLA"):
        return HEADINGS[1]
    if not has_kernel(overload, "CPU") or has_kernel(overload, "CompositeExplicitAutograd"):
        return None
    name, _, form = overload.partition(".")
    return HEADINGS[2] if decompositions.find(name, form) else HEADINGS[3]


def operators_by_heading() -> dict[str, list[str]]:
    """An operator whose overloads differ goes under the first heading that any of them has."""
    torch.empty(0, device="xla")  # Some kernels are registered at the first use of the device.
    lowered = set(_XLAC.lowered_overloads())
    headings = defaultdict(set)
    for overload in torch._C._dispatch_get_all_op_names():
        if overload.startswith("aten::") and (heading := _heading(overload, lowered)):
            name = overload.removeprefix("aten::").partition(".")[0]
            headings[name if name.endswith("__") else name.removesuffix("_")].add(heading)
    return {
        heading: sorted(name for name, found in headings.items() if min(found, key=HEADINGS.index) == heading)
        for heading in HEADINGS
    }


def current_page() -> str:
    sections = [PAGE.read_text().partition(MARKER)[0] + MARKER]
    for heading, names in operators_by_heading().items():
        sections += [
            f"### {heading} ({len(names)})",
            textwrap.fill(" ".join(f"`{name}`" for name in names), 110),
        ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page())
