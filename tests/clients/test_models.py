from pathlib import Path

import pytest
from architectures import ARCHITECTURES
from forked import SERVING, forked
from sweep import TOLERANCE, compare

PACKAGES = "timm"

if SERVING:
    import import_timm  # noqa: F401
    import transformers.modeling_utils  # noqa: F401


def documented():
    """The cells of each row of the table, by architecture."""
    lines = (Path(__file__).parents[2] / "docs" / "models.md").read_text().partition("<!--")[2].splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    return {row[0]: row for row in rows[2:]}


def test_the_manual_lists_every_architecture():
    assert list(documented()) == list(ARCHITECTURES), "run docs/generate_models.py"


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
@forked(LAZULI_COMPILE="always")
def test_an_architecture_trains_as_on_the_cpu(name):
    result = compare(name)
    assert all(error < TOLERANCE for error in result.errors.values()), result
    assert (result.fallbacks, result.late_compiles) == ([], 0), result
    assert result.cells()[-2:] == documented()[name][-2:], "run docs/generate_models.py"
