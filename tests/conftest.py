import contextlib
import os

import plugin_under_test

os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="2", LAZULI_FALLBACK="silent", LAZULI_COMPILE="always")
os.environ.update(plugin_under_test.settings(device_count=2))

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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Real hardware may have fewer devices than a test uses."""
    try:
        return (yield)
    except IndexError as error:
        if plugin_under_test.DEVICE == "CPU" or "this process has 1 XLA device" not in str(error):
            raise
        pytest.skip("needs a second device")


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
