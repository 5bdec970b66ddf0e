"""Operators whose results' sizes depend on the data run on the device, and the host reads only a count."""

import pytest
import torch
from support import assert_same_as_cpu, to_device

import torch_xla
import torch_xla.debug.metrics as met

EVERYTHING = {"return_inverse": True, "return_counts": True}
USES = {
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 1),
    "mask": lambda x: x[x[:, 0] > 0],
    "masked_select": lambda x: x.masked_select(x < 2),
    "unique": lambda x: x.unique(**EVERYTHING),
    "unique rows": lambda x: x.unique(dim=0, **EVERYTHING),
    "unique columns": lambda x: x.t().unique(dim=-1, **EVERYTHING),
    "consecutive": lambda x: x.unique_consecutive(**EVERYTHING),
    "consecutive rows": lambda x: x.unique_consecutive(dim=0, **EVERYTHING),
    "bincount": lambda x: x.flatten().bincount(minlength=2),
    "weighted bincount": lambda x: x[:, 0].bincount(x[:, 1] / 2),
    "repeat_interleave": lambda x: x.repeat_interleave(x[:, 1], dim=0),
}


@pytest.mark.parametrize("name", USES)
def test_only_the_count_is_read(name):
    x = torch.randint(3, (300, 5))
    _results = USES[name](to_device(x))
    torch_xla.sync()
    reads, read_bytes, _ = met.metric_data("InboundData")
    assert reads == 1 and read_bytes <= 16
    assert_same_as_cpu(USES[name], x)


@pytest.mark.parametrize(
    "name", ["nonzero", "mask", "unique", "consecutive", "bincount", "repeat_interleave"]
)
@pytest.mark.parametrize("rows", [0, 1, 4])
def test_of_nothing_and_of_zeros(name, rows):
    assert_same_as_cpu(USES[name], torch.zeros(rows, 2, dtype=torch.int64))


def test_each_nan_is_unique():
    x = torch.tensor([2.0, torch.nan, -1, 2, torch.nan, torch.inf])
    assert_same_as_cpu(lambda x: x.unique(return_counts=True), x)


@pytest.mark.parametrize("use", [torch.bincount, torch.repeat_interleave])
def test_a_negative_count_is_refused(use):
    with pytest.raises(RuntimeError, match="negative"):
        use(torch.tensor([3, -1]).to("xla"))
