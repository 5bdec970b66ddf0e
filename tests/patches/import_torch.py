"""Prints, as JSON, the modules of PyTorch that fail to import: without `torch_xla`, and in each order with it."""

import importlib
import json
import multiprocessing
import os
import warnings
from pathlib import Path

import torch

# Programs, and PyTorch's own test suite, which freezes settings and starts threads as it is imported.
LEFT_OUT = ("__main__", "torch.testing._internal", ".examples.")


def module_names():
    root = Path(torch.__file__).parents[1]
    paths = sorted(path.relative_to(root).with_suffix("") for path in root.glob("torch/**/*.py"))
    names = [".".join(path.parts).removesuffix(".__init__") for path in paths]
    return [x for x in names if not any(part in x for part in LEFT_OUT)]


def import_lazuli():
    importlib.import_module("torch_xla")


def use_device():
    import_lazuli()
    assert (torch.ones(2, device="xla") + 1).tolist() == [2, 2]


def nothing():
    pass


ORDERS = {
    "without": (nothing, nothing),
    "before the import": (nothing, use_device),
    "after the import": (import_lazuli, use_device),
    "after the first use": (use_device, use_device),
}


def failures(order, names):
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    before, after = ORDERS[order]
    before()
    failed = {}
    for name in names:
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            failed[name] = type(error).__name__
    after()
    return failed


if __name__ == "__main__":
    names = module_names()
    assert "torch.distributed.optim" in names
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps({order: pool.apply(failures, [order, names]) for order in ORDERS}))
