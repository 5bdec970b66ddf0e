"""Gives the wheel the version of the PyTorch that it is built against, and ties it to that minor version."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    major, minor = version("torch").split(".")[:2]
    return {
        "version": f"{major}.{minor}.0+lazuli",
        "dependencies": [f"torch=={major}.{minor}.*", *settings["dependencies"]],
    }
