"""Acts on a module that may be imported later, or never. Importing it ourselves would cost every user seconds."""

import fnmatch
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_Action = Callable[[ModuleType], object]
_waiting: dict[str, list[_Action]] = {}


def watch() -> None:
    sys.meta_path.insert(0, _Finder())


def when_imported(pattern: str, action: _Action) -> None:
    """Calls the action with each submodule whose name fits the pattern: at once, or at the end of its import."""
    _waiting.setdefault(pattern, []).append(action)
    for name in fnmatch.filter(list(sys.modules), pattern):
        if module := sys.modules.get(name):
            action(module)


def _actions_for(name: str) -> list[_Action]:
    return [
        each for pattern in list(_waiting) if fnmatch.fnmatchcase(name, pattern) for each in _waiting[pattern]
    ]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for action in _actions_for(self.name):
            action(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if _actions_for(name) else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec
