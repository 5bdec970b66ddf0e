import contextlib
import os

os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="2", LAZULI_FALLBACK="silent", LAZULI_COMPILE="always")

import pytest
import torch
from hypothesis import HealthCheck, settings

import torch_xla
import torch_xla.debug.metrics as met

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# The tests run in one process for each core.
torch.set_num_threads(1)


@pytest.fixture
def device():
    return torch_xla.device()


@pytest.fixture(autouse=True)
def fresh_state():
    """Each test starts seeded, with zeroed metrics, and inherits no pending work or fault."""
    torch.manual_seed(0)
    met.clear_all()
    yield
    with contextlib.suppress(RuntimeError, IndexError):
        torch_xla.sync(wait=True)
