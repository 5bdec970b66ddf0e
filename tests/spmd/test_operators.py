"""The OpInfo database with operands and results split at random, seldom evenly."""

import random

import pytest
import torch
from on_devices import grid, on_devices
from operators import exceptions
from operators.opinfo import accepted_by_cpu, assert_matches_cpu, calls_of, cases, entries_for
from operators.test_opinfo import gradients_of, has_gradients
from torch.utils._pytree import tree_map_only

import torch_xla.distributed.spmd as xs

ENTRIES = {
    entry.full_name: entry
    for entry in entries_for(torch.float32)
    if entry.full_name not in exceptions.FALLBACKS
}


def names(check, entries):
    """The process with the devices gets the name, since an entry cannot be pickled."""
    return [
        pytest.param(case.id, id=case.id, marks=case.marks) for case in cases(check, entries, quick_share=0)
    ]


def split_copy(tensor, choices):
    copy = tensor.detach().clone()
    dims = [[] for _ in range(copy.dim())]
    for axis in choices.sample(["x", "y"], 2):
        if dims and choices.random() < 0.8:
            choices.choice(dims).append(axis)
    if copy.is_xla and copy.numel() > 0:
        xs.annotate_custom_sharding(copy, grid(), tuple(tuple(axes) or None for axes in dims))
    return copy.requires_grad_(tensor.requires_grad)


def check(name, function, **options):
    def run(call):
        choices = random.Random(name + repr(call))

        def split(data):
            if isinstance(data, torch.Size):
                return data
            return tree_map_only(torch.Tensor, lambda tensor: split_copy(tensor, choices), data)

        return split(function(call.map(split)))

    calls = accepted_by_cpu(run, calls_of(ENTRIES[name], torch.float32, **options))
    assert calls
    assert_matches_cpu(ENTRIES[name], run, calls)


@pytest.mark.parametrize("name", names("sharded", ENTRIES.values()))
@on_devices()
def test_values(name):
    check(name, lambda call: call(ENTRIES[name]))


@pytest.mark.parametrize("name", names("sharded_gradients", filter(has_gradients, ENTRIES.values())))
@on_devices()
def test_gradients(name):
    check(name, gradients_of(ENTRIES[name]), requires_grad=True)
