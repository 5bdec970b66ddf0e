"""Which part of a long list of cases is run this time. The commit decides, so that over many commits all are."""

import os
import subprocess
import zlib
from pathlib import Path


def _commit():
    try:
        command = ["git", "rev-parse", "--short=12", "HEAD"]
        return subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True
        ).stdout.strip()
    except FileNotFoundError:
        return ""


# In the environment, so that pytest's workers agree even if a commit is made as they start.
SEED = os.environ["TEST_ROTATION"] = os.environ.get("TEST_ROTATION") or _commit() or "0"


def _place(text):
    return zlib.crc32(text.encode()) / 2**32


def is_due(name, share, seed=SEED):
    """Each name has a fixed place on a circle, and the seed turns an arc of this share around it."""
    return (_place(name) - _place(seed)) % 1 < share


def share_that_is_due(count, seed=SEED):
    """From 1 to the count."""
    return zlib.crc32(f"share {seed}".encode()) % count + 1
