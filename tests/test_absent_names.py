"""What Lazuli lacks of torch_xla raises an error that says what to use, and does not seem to be there."""

import importlib
import importlib.util
import re

import pytest
import torch

import torch_xla
from torch_xla._internal.startup.absent_names import TABLE

MODULES = {path: each["why"] for each in TABLE["absent_module"] for path in each["names"].split()}
NAMES = [(each["module"], name, each["why"]) for each in TABLE["absent"] for name in each["names"].split()]


def assert_explained(module, name, why):
    with pytest.raises(ImportError, match=re.escape(why)):
        exec(f"from {module} import {name}")
    assert_attribute_explained(importlib.import_module(module), name, why)


def assert_attribute_explained(owner, name, why):
    assert not hasattr(owner, name)
    with pytest.raises(AttributeError, match=re.escape(why)):
        getattr(owner, name)


def test_every_entry_says_what_to_use():
    assert [each for each in TABLE["absent"] + TABLE["absent_module"] if "Use " not in each["why"]] == []


@pytest.mark.parametrize("path", MODULES)
def test_an_absent_module_gives_its_advice(path):
    assert importlib.util.find_spec(path) is None
    with pytest.raises(ModuleNotFoundError, match=re.escape(MODULES[path])):
        importlib.import_module(path)
    assert_explained(*path.rsplit(".", 1), MODULES[path])


@pytest.mark.parametrize(("module", "name", "why"), NAMES, ids=[name for _, name, _ in NAMES])
def test_an_absent_name_gives_its_advice(module, name, why):
    owner, _, member = name.partition(".")
    if module in MODULES:
        with pytest.raises(ModuleNotFoundError, match=re.escape(MODULES[module])):
            exec(f"from {module} import {name}")
    elif member:
        assert_attribute_explained(getattr(importlib.import_module(module), owner), member, why)
    else:
        assert_explained(module, name, why)


def test_instances_give_the_advice_too_and_other_names_fail_as_usual():
    wrapper = torch_xla.distributed.fsdp.XlaFullyShardedDataParallel(torch.nn.Linear(2, 3))
    assert_attribute_explained(wrapper, "assert_state", "no such states")
    assert_attribute_explained(torch_xla.core.xla_builder.Op(None), "dynamic_reshape", "padding")
    assert wrapper.out_features == 3
    for owner in wrapper, torch_xla, torch_xla.xm, torch_xla.experimental:
        assert_attribute_explained(owner, "misspelled", "has no attribute 'misspelled'")
