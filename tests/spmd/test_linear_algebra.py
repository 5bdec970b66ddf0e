"""Linear algebra on matrices that are split, and on batches that are."""

import functools

import pytest
from on_devices import on_devices, sharded
from operators.linear_algebra import USES, assert_as_accurate_as_cpu, general, with_gradient
from torch import linalg

import torch_xla
import torch_xla.debug.metrics as met


@pytest.mark.slow
@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize(
    ("shape", "spec"),
    [((4, 6, 6), ("y", "x", None)), ((3, 7, 7), ("x", None, "y")), ((132, 132), ("x", "y"))],
)
@on_devices()
def test_values_and_gradients(name, shape, spec):
    a = general(*shape)
    assert_as_accurate_as_cpu(functools.partial(with_gradient, USES[name]), a, sharded(a, *spec))
    assert met.executed_fallback_ops() == []


@on_devices()
def test_each_device_takes_its_own_part_of_a_batch():
    a = general(8, 5, 5)
    inverse = linalg.inv(sharded(a, ("x", "y"), None, None))
    torch_xla.sync()
    assert torch_xla._XLAC._get_xla_sharding_spec(inverse).startswith("{devices=[8,1,1]")
    assert_as_accurate_as_cpu(lambda x: [inverse if x.is_xla else linalg.inv(x)], a, inverse)
