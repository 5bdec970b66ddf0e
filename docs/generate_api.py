"""Writes api.md from public_names.txt and the installed package: python docs/generate_api.py"""

import importlib
import inspect
import re
import tomllib
from collections.abc import Collection
from pathlib import Path

from torch_xla import _XLAC

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# The API of torch_xla 2.9

<!-- Written by docs/generate_api.py. -->

Every public name of torch_xla 2.9 either works or is absent; none is a stub. Each has a docstring, and [the same
parameters](public_names.txt) unless this page says otherwise. Where a default is a list, a dict or another library's
object, `None` stands for it. After `import torch_xla`, each module is an attribute of its package.

`experimental.custom_kernel` has `flash_attention`, which `scaled_dot_product_attention` computes on every device. The
Pallas kernels are absent, and so are the exports to TensorFlow and with unbounded shapes: use
[`torch_xla.stablehlo`](export.md).

## Operators and private names

| Where | Names |
| --- | --- |
| `torch.ops.xla` | [`dynamo_mark_sharding`](spmd.md#partition-specs), `dynamo_set_buffer_donor_` |
| The same, after importing `experimental.custom_kernel` | `flash_attention` |
| The same, after importing `experimental.xla_marker` | [`mark_tensor`](export.md#keeping-a-part-whole) |
| `_internal.pjrt` | `spawn`, `spawn_threads`, `run_multiprocess`, `initialize_{{single,multi}}process` |
| `_internal.tpu` | `get_tpu_env`, `get_tpu_type`, `num_available_chips`, `num_available_devices`, `version` |
| `_XLAC` | {calls} |

Under `torch.compile`, `dynamo_set_buffer_donor_(x, True)` lets the program reuse the memory of the input `x`, so that
a cache is updated without a second copy. If the function does not write to `x`, reading it afterwards raises.
"""
EXCEPTIONS = tomllib.loads(PAGE.with_name("absent_names.toml").read_text())


def exceptions(kind: str, module: str) -> list[tuple[list[str], str]]:
    return [(each["names"].split(), each["why"]) for each in EXCEPTIONS[kind] if each["module"] == module]


def public_names() -> dict[str, dict[str, str]]:
    """By module and name, the parameters in parentheses. They are empty where the name has none of its own."""
    modules: dict[str, dict[str, str]] = {}
    for line in PAGE.with_name("public_names.txt").read_text().splitlines()[1:]:
        name = line.strip().partition("(")[0]
        if line.startswith(" "):
            modules[next(reversed(modules))][name] = line.strip().removeprefix(name)
        else:
            modules[name] = {}
    return modules


def exists(module: str, name: str) -> bool:
    owner, _, member = name.partition(".")
    try:
        found = getattr(importlib.import_module(module), owner)
    except (ModuleNotFoundError, AttributeError):
        return False
    return not member or hasattr(found, member) or member in inspect.get_annotations(found)


def section(module: str, names: Collection[str]) -> str:
    absent = exceptions("absent", module)
    excused = {name for listed, _ in absent for name in listed}
    working = [name for name in names if not {name, name.partition(".")[0]} & excused]
    if wrong := [name for name in names if exists(module, name) != (name in working)]:
        raise SystemExit(f"absent_names.toml is wrong about {wrong} in {module}")
    entries = []
    for name in (name for name in working if "." not in name):
        members = [each.partition(".")[2] for each in working if each.startswith(f"{name}.")]
        entries.append(f"`{name}`" + (f" ({', '.join(members)})" if members else ""))
    lines = [f"- Works: {', '.join(entries)}."] if entries else []
    for label, groups in ("Other parameters", exceptions("differs", module)), ("Absent", absent):
        lines += (f"- {label}: {', '.join(f'`{name}`' for name in listed)}. {why}" for listed, why in groups)
    return f"\n## `{module}`\n\n" + "\n".join(lines) + "\n"


def page() -> str:
    calls = [name for name in vars(_XLAC) if re.match("_[a-z]", name)] + [
        "OpSharding",
        "lowering.LoweringContext",
    ]
    introduction = INTRODUCTION.format(calls=", ".join(f"`{name}`" for name in sorted(calls)))
    return introduction + "".join(section(module, names) for module, names in public_names().items())


if __name__ == "__main__":
    PAGE.write_text(page())
