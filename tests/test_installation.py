import subprocess
import sys
from pathlib import Path

import pytest
from support import environment

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_an_installed_package_runs_the_readmes_example_from_any_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", ROOT], check=True)
    example = (ROOT / "README.md").read_text().split("```python")[1].split("```")[0]
    done = subprocess.run(
        [python, "-c", example], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert 0 <= float(done.stdout) < 1
