import contextlib
import os
import random
import zlib

import plugin_under_test

os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="2", LAZULI_FALLBACK="silent", LAZULI_COMPILE="always")
# Or what a test compiled would depend on the shapes in the tests before it, and on the clock.
os.environ.update(LAZULI_BUCKETS="never", LAZULI_BACKGROUND_COMPILE="0")
os.environ.update(plugin_under_test.settings(device_count=2))

import pytest
import rotation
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


def pytest_addoption(parser):
    parser.addoption(
        "--share",
        metavar="I/N",
        help="run the Ith of N shares of the tests, which together are all; with `any` for I, the commit chooses",
    )
    parser.addoption(
        "--replay",
        action="store_true",
        help="replay new graphs, as is the default for users, and leave out the tests that are marked `compiled`",
    )
    parser.addoption(
        "--pad",
        action="store_true",
        help="pad every size of every graph, and fail a test in which that is refused",
    )


def pytest_report_header():
    return f"TEST_ROTATION={rotation.SEED} chooses the same quick cases again"


def pytest_configure(config):
    if config.getoption("pad"):
        os.environ["LAZULI_BUCKETS"] = "always"
    if config.getoption("replay"):
        os.environ["LAZULI_COMPILE"] = "auto"


def pytest_collection_modifyitems(config, items):
    share, _, shares = (config.getoption("share") or "1/1").partition("/")
    if share == "any" and shares.isdecimal() and int(shares):
        share = str(rotation.share_that_is_due(int(shares)))
    if not (share.isdecimal() and shares.isdecimal() and 1 <= int(share) <= int(shares)):
        raise pytest.UsageError(f"--share must be like 2/8, but is {config.getoption('share')}")

    def is_chosen(item):
        if config.getoption("replay") and item.get_closest_marker("compiled"):
            return False
        return zlib.crc32(f"{item.path.name} {item.name}".encode()) % int(shares) == int(share) - 1

    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, items)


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
def fresh_state(pytestconfig):
    """Each test starts seeded, with zeroed metrics, and inherits no pending work or fault."""
    torch.manual_seed(0)
    random.seed(0)  # OpInfo draws some arguments from it, such as the margins of losses.
    met.clear_all()
    yield
    with contextlib.suppress(RuntimeError, IndexError):
        torch_xla.sync(wait=True)
    assert not (pytestconfig.getoption("pad") and met.counter_value("PaddingRefused"))
