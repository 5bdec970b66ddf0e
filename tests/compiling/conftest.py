import pytest


@pytest.fixture
def by_default(monkeypatch):
    """As for a user who has set nothing: a new graph is replayed."""
    monkeypatch.delenv("LAZULI_COMPILE")
    monkeypatch.delenv("LAZULI_BUCKETS")
