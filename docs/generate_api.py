"""Writes api.md from public_names.txt and the installed package: python docs/generate_api.py"""

import importlib
import inspect
import tomllib
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# The API of torch_xla 2.9

<!-- Written by docs/generate_api.py. -->

Every public name of torch_xla 2.9 either works or is absent; none is a stub. Each has a docstring. Also absent are the
Pallas kernels, which need a TPU, and the exports to TensorFlow and with unbounded shapes: use
`torch.nn.functional.scaled_dot_product_attention` and [`torch_xla.stablehlo`](export.md).
"""
ABSENT = tomllib.loads(PAGE.with_name("absent_names.toml").read_text())["absent"]


def public_names() -> dict[str, list[str]]:
    modules: dict[str, list[str]] = {}
    for line in PAGE.with_name("public_names.txt").read_text().splitlines()[1:]:
        name, *members = line.split()
        if line.startswith(" "):
            modules[next(reversed(modules))] += [name, *(f"{name}.{member}" for member in members)]
        else:
            modules[name] = []
    return modules


def exists(module: str, name: str) -> bool:
    owner, _, member = name.partition(".")
    try:
        found = getattr(importlib.import_module(module), owner)
    except (ModuleNotFoundError, AttributeError):
        return False
    return not member or hasattr(found, member) or member in inspect.get_annotations(found)


def section(module: str, names: list[str]) -> str:
    absent = [(entry["names"].split(), entry["why"]) for entry in ABSENT if entry["module"] == module]
    excused = {name for listed, _ in absent for name in listed}
    working = [name for name in names if not {name, name.partition(".")[0]} & excused]
    if wrong := [name for name in names if exists(module, name) != (name in working)]:
        raise SystemExit(f"absent_names.toml is wrong about {wrong} in {module}")
    entries = []
    for name in (name for name in working if "." not in name):
        members = [each.partition(".")[2] for each in working if each.startswith(f"{name}.")]
        entries.append(f"`{name}`" + (f" ({', '.join(members)})" if members else ""))
    lines = [f"- Works: {', '.join(entries)}."] if entries else []
    lines += (f"- Absent: {', '.join(f'`{name}`' for name in listed)}. {why}" for listed, why in absent)
    return f"\n## `{module}`\n\n" + "\n".join(lines) + "\n"


def page() -> str:
    return INTRODUCTION + "".join(section(module, names) for module, names in public_names().items())


if __name__ == "__main__":
    PAGE.write_text(page())
