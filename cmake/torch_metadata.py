"""Gives the package the version of the PyTorch that it is built against, which is what libraries check.

It does not require the user's PyTorch, since an installer meets a requirement by replacing what is there. The extra
`torch` does, for those who want that, and the import refuses any other minor version.
"""

from collections.abc import Mapping
from typing import Any

import installed_torch


class Provider:
    """Its methods are the hooks of the dynamic-metadata specification."""

    _is_sdist = False

    def build_state(self, build_state: str) -> None:
        self._is_sdist = build_state == "sdist"

    def _users_torch(self) -> installed_torch.Torch | None:
        try:
            return installed_torch.users_own()
        except installed_torch.Refusal:
            # Packing the sources needs no PyTorch.
            if self._is_sdist:
                return None
            raise

    def get_requires_for_dynamic_metadata(self, settings: Mapping[str, Any]) -> list[str]:
        try:
            return [] if installed_torch.users_own() else [f"torch=={installed_torch.DEFAULT}"]
        except installed_torch.Refusal:
            # This hook is not told what is being built. `dynamic_metadata` is, and refuses a wheel.
            return []

    def dynamic_wheel(self, settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True, "optional-dependencies": True}

    def dynamic_metadata(self, settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
        own = self._users_torch()
        version = own.version if own else installed_torch.DEFAULT
        major, minor = installed_torch.minor_of(version)
        matching = [f"torch=={major}.{minor}.*"]
        return {
            "version": installed_torch.package_version(version),
            "dependencies": [] if own or self._is_sdist else matching,
            "optional-dependencies": {"torch": matching},
        }
