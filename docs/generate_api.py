"""Writes api.md from public_names.txt and the installed package: python docs/generate_api.py"""

import importlib
import inspect
import re
from collections.abc import Collection
from pathlib import Path

from torch_xla import _XLAC
from torch_xla._internal.startup.absent_names import TABLE

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# The API of torch_xla 2.9

<!-- Written by docs/generate_api.py. -->

Every public name of torch_xla 2.9 either works or is absent; none is a stub. Using or importing an absent one raises an
error with this page's advice, and `hasattr` is false for it. Each that works has a docstring, and [the same
parameters](public_names.txt) unless this page says otherwise. Where a default is a list, a dict or another library's
object, `None` stands for it. After `import torch_xla`, each module is an attribute of its package.

## Absent modules

| Modules | Why, and what to use |
| --- | --- |
{modules}

## Operators and private names

| Where | Names |
| --- | --- |
| `torch.ops.xla` | [`dynamo_mark_sharding`](spmd.md#partition-specs), `dynamo_set_buffer_donor_` |
| The same, after importing `experimental.custom_kernel` | [Its kernels](kernels.md) |
| The same, after importing `experimental.xla_marker` | [`mark_tensor`](export.md#keeping-a-part-whole) |
| `_internal.jax_workarounds` | `jax_env_context`, `jax_import_guard`, `maybe_get_jax`, `requires_jax` |
| `_internal.pjrt` | `spawn`, `spawn_threads`, `run_multiprocess`, `initialize_{{single,multi}}process` |
| `_internal.tpu` | `get_tpu_{{env,type}}`, `num_available_{{chips,devices}}`, `num_tpu_workers`, `version` |
| `runtime` | `_init_world_size_ordinal` |
| `version` | `__version__`, `__torch_gitrev__`, and `__xla_gitrev__`, which is the version too |
| `_XLAC` | {calls} |

Under `torch.compile`, `dynamo_set_buffer_donor_(x, True)` lets the program reuse the memory of the input `x`, so that
a cache is updated without a second copy. If the function does not write to `x`, reading it afterwards raises. An input
that is only written at indices or in slices, as by `index_copy_`, needs no such call.
"""


def exceptions(kind: str, module: str) -> list[tuple[list[str], str]]:
    return [(each["names"].split(), each["why"]) for each in TABLE[kind] if each["module"] == module]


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


def quoted(names: Collection[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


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
        lines += (f"- {label}: {quoted(listed)}. {why}" for listed, why in groups)
    return f"\n## `{module}`\n\n" + "\n".join(lines) + "\n"


def page() -> str:
    calls = [name for name in vars(_XLAC) if re.match("_[a-z]", name)] + [
        "OpSharding",
        "lowering.LoweringContext",
    ]
    modules = [f"| {quoted(each['names'].split())} | {each['why']} |" for each in TABLE["absent_module"]]
    introduction = INTRODUCTION.format(calls=quoted(sorted(calls)), modules="\n".join(modules))
    return introduction + "".join(section(module, names) for module, names in public_names().items())


if __name__ == "__main__":
    PAGE.write_text(page())
