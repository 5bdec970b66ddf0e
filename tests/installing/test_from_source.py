"""A build from the source takes the PyTorch that is there, or says why it cannot."""

import json
import subprocess
import sys

import pytest

from installing.environments import ROOT, Environment

FINDER = ROOT / "cmake" / "installed_torch.py"


@pytest.fixture
def new(tmp_path):
    return Environment(tmp_path / "an environment")


@pytest.mark.parametrize(
    ("version", "ours"), [("2.11.0+cu128", "2.11.0"), ("2.14.1", "2.14.0"), ("2.16.0a0+git12ab", "2.16.0")]
)
def test_the_package_takes_the_minor_version_of_pytorch(new, version, ours):
    new.pretend_to_have_torch(version)
    found = json.loads(new.run(FINDER, "", "").stdout)
    assert (found["version"], found["lazuli"]) == (version, f"{ours}+lazuli")
    assert found["headers"] == str(new.packages / "torch" / "include")


def test_an_installer_with_an_environment_of_its_own_gets_the_active_ones_pytorch(new, tmp_path):
    new.pretend_to_have_torch("2.12.1")
    for_the_build = Environment(tmp_path / "build")
    done = for_the_build.run(FINDER, "", "", PATH=f"{for_the_build.python.parent}:{new.python.parent}")
    assert json.loads(done.stdout)["folder"] == str(new.packages / "torch")


@pytest.mark.parametrize(
    ("version", "has_headers", "reason"),
    [
        ("2.9.1", True, "has torch 2.9.1."),
        ("3.0.0", True, "has torch 3.0.0."),
        ("2.13.0", False, "came without its C++ headers."),
        (None, False, "pass --no-build-isolation."),
    ],
)
def test_a_pytorch_that_cannot_serve_is_refused_in_one_sentence(new, version, has_headers, reason):
    if version:
        new.pretend_to_have_torch(version, has_headers=has_headers)
    done = new.run(FINDER, "", "", PATH=str(new.python.parent))
    (line,) = done.stderr.splitlines()
    assert (
        done.returncode == 1 and line.startswith("Lazuli cannot be built, because") and line.endswith(reason)
    )


def would_install(new, *options):
    done = new.pip("install", "--quiet", "--dry-run", "--report", "-", *options, ROOT)
    assert done.returncode == 0, done.stderr
    return {
        each["metadata"]["name"]: each["metadata"]["version"] for each in json.loads(done.stdout)["install"]
    }


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--upgrade", "--force-reinstall")], ids=["plain", "forced"])
def test_pip_sees_through_its_own_isolation_and_changes_no_pytorch(new, options):
    new.pretend_to_have_torch("2.12.1")
    chosen = would_install(new, *options)
    assert chosen["torch_xla"] == "2.12.0+lazuli" and "torch" not in chosen


@pytest.mark.slow
def test_pip_shows_the_refusal(new):
    new.pretend_to_have_torch("2.9.1")
    done = new.pip("install", ROOT)
    assert done.returncode == 1 and "Lazuli cannot be built, because it supports torch 2.11" in done.stderr
    assert "Traceback" not in done.stderr and new.pip("freeze").stdout == "torch==2.9.1\n"


@pytest.mark.slow
def test_the_sdist_installs_with_a_pytorch_where_there_is_none_and_runs_the_readmes_example(new, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, ROOT], check=True)
    new.install("--no-cache-dir", *tmp_path.glob("*.tar.gz"))
    done = new.run("-c", (ROOT / "README.md").read_text().split("```python")[1].split("```")[0])
    assert (done.returncode, done.stderr) == (0, "")
    assert 0 <= float(done.stdout) < 1
