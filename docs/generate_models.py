"""Rewrites the table of models.md by running the sweep, which takes minutes: python docs/generate_models.py

It needs the packages that `make test` installs.
"""

import os
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).with_name("models.md")
TESTS = Path(__file__).parents[1] / "tests"
MARKER = "<!-- The rest is written by docs/generate_models.py. -->"

if __name__ == "__main__":
    folders = [TESTS, Path(sys.prefix, "extra", "timm"), os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(map(str, filter(None, folders)))
    table = subprocess.check_output(
        [sys.executable, TESTS / "clients" / "sweep.py"],
        env={**os.environ, "PYTHONPATH": path, "LAZULI_COMPILE": "always"},
        text=True,
    )
    PAGE.write_text(f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}\n\n{table}")
