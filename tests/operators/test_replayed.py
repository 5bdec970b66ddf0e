"""The OpInfo database once more, where graphs are replayed on PyTorch's kernels and not compiled."""

import plugin_under_test
import pytest
import torch
from support import make_graph_new

from operators.opinfo import accepted_by_cpu, assert_matches_cpu, calls_of, cases, entries_for
from operators.test_opinfo import gradients_of, has_gradients, in_place

pytestmark = pytest.mark.skipif(plugin_under_test.DEVICE != "CPU", reason="only the CPU plugin replays")
ENTRIES = entries_for(torch.float32)


@pytest.fixture(autouse=True)
def replaying(monkeypatch):
    monkeypatch.delenv("LAZULI_COMPILE")
    return make_graph_new()


@pytest.mark.parametrize("entry", cases("replay", ENTRIES, quick_share=0.15))
def test_values(entry):
    assert_matches_cpu(entry, lambda call: call(entry), calls_of(entry, torch.float32))


@pytest.mark.parametrize(
    "entry", cases("replayed_gradients", filter(has_gradients, ENTRIES), quick_share=0.1)
)
def test_gradients(entry):
    assert_matches_cpu(entry, gradients_of(entry), calls_of(entry, torch.float32, requires_grad=True))


@pytest.mark.parametrize(
    "entry",
    cases("replayed_in_place", [entry for entry in ENTRIES if entry.inplace_variant], quick_share=0.1),
)
def test_in_place(entry):
    assert_matches_cpu(
        entry, in_place(entry), accepted_by_cpu(in_place(entry), calls_of(entry, torch.float32))
    )
