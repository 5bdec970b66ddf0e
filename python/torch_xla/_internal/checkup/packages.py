"""The installed packages that matter to Lazuli, against the versions that it asks for."""

import importlib.metadata
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

# The hardware check runs a build that has no metadata, so the plugins are named here too.
_PLUGINS = ("xla-cpu-pjrt", "jax-cuda13-pjrt", "jax-cuda12-pjrt", "xla-cuda13-pjrt", "libtpu")
_OTHERS = ("numpy", "jax", "jaxlib", "triton", "accelerate", "transformers", "lightning", "timm")


def version_of(name: str) -> str | None:
    return next((package.version for package in importlib.metadata.distributions(name=name)), None)


def _wanted() -> dict[str, SpecifierSet]:
    own = next(iter(importlib.metadata.distributions(name="torch_xla")), None)
    requirements = map(Requirement, (own and own.requires) or [])
    return {each.name: each.specifier for each in requirements if each.specifier and each.name != "torch"}


def rows() -> Iterator[tuple[str, str]]:
    wanted = _wanted()
    for name in dict.fromkeys([*_PLUGINS, *_OTHERS, *wanted]):
        if version := version_of(name):
            fits = wanted.get(name, SpecifierSet()).contains(version, prereleases=True)
            yield name, version if fits else f"{version} (WARNING: Lazuli asks for {wanted[name]})"
