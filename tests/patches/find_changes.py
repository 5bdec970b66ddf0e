"""Prints, as JSON, how what each stage of a job changes in other libraries differs from the table of patches."""

import gc
import importlib
import json
import multiprocessing
import operator
import pkgutil
import sys

import torch

LIBRARIES = ("torch.", "kernels.", "multiprocessing.reduction.")
CLIENTS = ("accelerate.", "jax.", "transformers.", "peft.", "torchao.")
# Our own module, PyTorch's counters and caches, and its records of operators, which the dispatcher is asked about.
BOOKKEEPING = (
    "torch.xla:",
    "torch.utils.hooks:RemovableHandle.next_id",
    "torch.jit._builtins:_builtin_table",
    *(
        "torch.fx.node:_side_effectful_functions",
        "torch.fx.experimental.proxy_tensor:_side_effectful_functions",
    ),
    *("torch.library:", "torch._library.", "torch.ops"),
)
OWN_KEYS = ("XLA", "AutogradXLA", "AutocastXLA")
OTHER_KEYS = ("CPU", "CUDA", "Meta", "Autograd", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
SHARED_KEYS = ("BackendSelect", "CompositeImplicitAutograd", "CompositeExplicitAutograd")


def contents(value):
    """Holds the objects, so that no id is used again."""
    kind = type(value)
    if kind is list or kind is set:
        return value, *value
    if issubclass(kind, dict):
        return value, *dict.keys(value), *dict.values(value)
    if torch._ops.HigherOrderOperator in kind.__mro__:
        return value, *value.py_kernels.values(), sys.intern(repr(value.non_fallthrough_keys))
    return (value.__func__ if kind is staticmethod else value,)


def snapshot():
    found, classes = {"sys:meta_path": contents(sys.meta_path)}, {}
    for module_name, module in list(sys.modules.items()):
        if f"{module_name}.".startswith(LIBRARIES):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                found[f"{module_name}:{name}"] = contents(value)
                if issubclass(type(value), type) and module_name != "torch.xla":
                    classes[id(value)] = value
    for kind in classes.values():
        for name, value in vars(kind).items():
            found[f"{kind.__module__}:{kind.__qualname__}.{name} of {id(kind)}"] = contents(value)
    return found


def changes(before, after):
    return {
        name: held[0]
        for name, held in after.items()
        if (len(old := before.get(name, ())) != len(held) or any(map(operator.is_not, old, held)))
        and not name.startswith(BOOKKEEPING)
    }


def kernels(keys):
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    return {
        (key, name) for key in keys for name in registered(key) if not name.startswith(("xla::", "lazuli::"))
    }


def python_kernels():
    """Each is `namespace/name/key`."""
    parts = [each.split("/") for each in torch.library._impls]
    return {f"{space}::{name}" for space, name, key in parts if key in OWN_KEYS and space != "xla"}


def objects_of(target):
    """What the target names, with what it holds if it is a class or the table of higher-order operators."""
    value = pkgutil.resolve_name(target)
    if isinstance(value, type):
        return [value, *vars(value).values()]
    return [value, *value.values()] if value is torch._ops._higher_order_ops else [value]


def compare(states, stage, expected):
    """Runs the stage. `expected` gives the table's targets for it, once it has run."""
    kernels_before, in_python = kernels(OTHER_KEYS + SHARED_KEYS), python_kernels()
    stage()
    states.append(snapshot())
    changed = changes(*states[-2:])
    operators, targets = python_kernels() - in_python, set(expected())
    listed = {target: objects_of(target) for target in targets if "::" not in target}
    listed_ids = {id(value) for values in listed.values() for value in values}
    changed_ids = set(map(id, changed.values()))
    return {
        "unlisted": [name for name, value in changed.items() if id(value) not in listed_ids]
        + sorted(operators - targets)
        + sorted(map(str, kernels(OTHER_KEYS + SHARED_KEYS) - kernels_before)),
        "not made": [target for target, values in listed.items() if changed_ids.isdisjoint(map(id, values))]
        + sorted(targets - listed.keys() - operators),
    }


def import_everything():
    import torch_xla

    for module in pkgutil.walk_packages(torch_xla.__path__, "torch_xla."):
        importlib.import_module(module.name)


def modules_that_it_imports():
    import_everything()
    importlib.import_module("kernels")
    for patch in sys.modules["torch_xla._internal.patches.table"].PATCHES:
        if getattr(patch, "after", "").startswith("torch."):
            importlib.import_module(patch.after)
    return [name for name in sys.modules if name.startswith(("torch.", "kernels")) and name != "torch.xla"]


def main():
    gc.disable()  # It would take most of the time.
    # PyTorch's modules change one another as they are imported, so that comes first.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for name in pool.apply(modules_that_it_imports):
            if name not in sys.modules:
                importlib.import_module(name)

    def targets_at(name):
        table = sys.modules["torch_xla._internal.patches.table"]
        patches = [
            each for each in table.PATCHES if each.when.name == name and each.versions.include_installed
        ]
        if name == "IMPORT":
            patches += [each for each in table.OPT_INS if each.module in sys.modules]
        # The libraries that import torch_xla cannot be loaded before it. Their own tests need their patches.
        return [x for patch in patches for x in patch.targets if not x.startswith(CLIENTS)]

    states = [snapshot()]
    report = {
        "IMPORT": compare(states, lambda: importlib.import_module("torch_xla"), lambda: targets_at("IMPORT"))
    }
    from torch_xla._internal.base.milestones import Milestone
    from torch_xla._internal.patches.table import OPT_INS

    opted_in = [x for each in OPT_INS if each.module not in sys.modules for x in each.targets]
    report["public modules"] = compare(states, import_everything, lambda: opted_in)
    stages = {milestone: milestone.reach for milestone in Milestone if milestone is not Milestone.IMPORT}
    stages[Milestone.FIRST_USE] = lambda: torch.empty(0, device="xla")
    for milestone, stage in stages.items():
        report[milestone.name] = compare(states, stage, lambda name=milestone.name: targets_at(name))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
