"""Users' Triton kernels: interpreted on the host, and compiled for an H100."""

import os
import sys
from pathlib import Path

import pytest
from support import run_python

TRITON = Path(sys.prefix, "extra", "triton")
pytestmark = pytest.mark.slow


def run(function, **settings):
    assert TRITON.is_dir(), f"{TRITON} is missing; `make test-kernels` installs it"
    folders = Path(__file__).parent, Path(__file__).parents[1], TRITON
    run_python(
        f"import triton_job; triton_job.{function}()",
        PYTHONPATH=os.pathsep.join(map(str, folders)),
        **settings,
    )


def test_tritons_interpreter_gives_pytorchs_values_and_counts_as_a_fallback():
    run("interpret", TRITON_INTERPRET="1")


def test_kernels_compile_in_a_plan_for_an_h100_and_mistakes_are_named(tmp_path):
    run("compile_for_h100", TRITON_CACHE_DIR=str(tmp_path))
