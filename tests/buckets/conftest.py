import pytest

import torch_xla.debug.metrics as met


@pytest.fixture(autouse=True)
def with_buckets(monkeypatch):
    """Every graph is still compiled. A test fails if padding went wrong, and the true shapes ran in its place."""
    monkeypatch.delenv("LAZULI_BUCKETS")
    yield
    assert not met.counter_value("PaddingRefused")
