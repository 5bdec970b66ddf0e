"""Runs every snippet of the manual. `make test-docs` names this file."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import absent_gpu
import pytest
from manual.pages import PAGES, ROOT
from support import environment

import torch_xla.utils.utils as xu

DEVICES = {"spmd.md": "8", "partitioning.md": "8", "distributed.md": "2", "dtensor.md": "4"}
# `make test-wheel` and tests/installing run the likes of these.
SETS_UP = ("make ", "pip ")


class Block(NamedTuple):
    language: str
    title: str
    code: str
    # That of a `text` block which follows at once.
    output: str


def blocks(page):
    pattern = r'^ *```(\w+)(?: title="(.*?)")?\n(.*?)^ *```\n(?:\n```text\n(.*?)^```)?'
    found = [Block(*each) for each in re.findall(pattern, page.read_text(), re.S | re.M)]
    return [each._replace(code=textwrap.dedent(each.code)) for each in found]


def commands(block):
    lines = block.code.splitlines() if block.language == "sh" else []
    return "\n".join(line for line in lines if not line.startswith(SETS_UP))


def output_of(script, folder, settings):
    """A script that names `$NODE` is for two hosts, and runs twice at once."""
    meeting = {"FIRST_HOST": "127.0.0.1", "PORT": str(xu.get_free_tcp_ports()[0])}
    start = ["bash", "-e", "-c", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    hosts = [
        subprocess.Popen(start, cwd=folder, env=settings | meeting | {"NODE": node}, **pipes)
        for node in ("01" if "$NODE" in script else "0")
    ]
    outputs, errors = zip(*(host.communicate() for host in hosts), strict=True)
    assert not any(host.returncode for host in hosts), "\n".join([script, *errors])
    return "".join(outputs)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(each.language == "python" or commands(each) for each in blocks(page))],
    ids=lambda page: page.name,
)
def test_a_pages_snippets_run_in_order(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for block in blocks(page):
        if block.language == "python":
            with (tmp_path / (block.title or "page.py")).open("a") as file:
                file.write(block.code + "\n")

    settings = environment(CPU_NUM_DEVICES=DEVICES.get(page.name, "1"), JAX_PLATFORMS="cpu")
    settings["PATH"] = f"{Path(sys.executable).parent}:{settings['PATH']}"
    if page.name == "planning.md":
        settings["PYTHONPATH"] = str(absent_gpu.FOLDER)
    if (tmp_path / "page.py").exists():
        output_of("python page.py", tmp_path, settings)
    for block in filter(commands, blocks(page)):
        output = output_of(commands(block), tmp_path, settings)
        assert not block.output or output == block.output
