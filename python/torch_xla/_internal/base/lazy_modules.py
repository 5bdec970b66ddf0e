"""Makes a package's modules reachable as its attributes, and imports each only then."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any


def attributes_of(package: str, aliases: Mapping[str, str] | None = None) -> Callable[[str], Any]:
    """Returns the package's `__getattr__`. An alias stands for a path in it, such as `"a.b"` or `"a:f"`."""

    def find(name: str) -> Any:
        module, _, member = (aliases or {}).get(name, name).partition(":")
        path = f"{package}.{module}"
        if not name.isidentifier() or name.startswith("_") or importlib.util.find_spec(path) is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        found = importlib.import_module(path)
        return getattr(found, member) if member else found

    return find
