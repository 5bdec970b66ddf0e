"""Makes each name of torch_xla that Lazuli lacks raise an error that says what to use. `hasattr` stays false."""

import dis
import functools
import importlib.resources
import sys
import tomllib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NoReturn

from torch_xla._internal.patches import late_imports

TABLE = tomllib.loads(importlib.resources.files(__package__).joinpath("absent_names.toml").read_text("utf-8"))


def install() -> None:
    _explain(sys.modules["torch_xla"])
    late_imports.when_imported("torch_xla.*", _explain)
    sys.meta_path.append(_LastFinder())


@functools.cache
def _messages() -> dict[str, dict[str, str]]:
    """By module, and then by the name in it. An absent module is a name in its package."""
    named = [
        (each["module"], name, each["why"]) for each in TABLE["absent"] for name in each["names"].split()
    ]
    named += (
        (*path.rsplit(".", 1), each["why"])
        for each in TABLE["absent_module"]
        for path in each["names"].split()
    )
    messages: dict[str, dict[str, str]] = {}
    for module, name, why in named:
        messages.setdefault(module, {})[name] = f"Lazuli has no {module}.{name}. {why}"
    return messages


def _explain(module: ModuleType) -> None:
    if not (messages := _messages().get(module.__name__)):
        return
    vars(module)["__getattr__"] = _module_getattr(module.__name__, messages, vars(module).get("__getattr__"))
    for name, message in messages.items():
        owner, _, member = name.partition(".")
        if member:
            _explain_member(getattr(module, owner), member, message)


def _module_getattr(
    module: str, messages: Mapping[str, str], otherwise: Callable[[str], Any] | None
) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        if name in messages:
            # `from m import name` would replace an AttributeError with one that has lost the advice.
            caller = sys._getframe(1)
            if caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]:
                raise ImportError(messages[name], name=module)
            raise AttributeError(messages[name])
        if otherwise is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return otherwise(name)

    return find


class AbsentMember:
    """Raises when it is read from its class, or from an instance."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(self._message)


def _explain_member(kind: Any, member: str, message: str) -> None:
    setattr(kind, member, AbsentMember(message))
    if (otherwise := getattr(kind, "__getattr__", None)) is None:
        return

    # Python tries this next, and keeps only its error.
    def find(self: object, name: str) -> Any:
        try:
            return otherwise(self, name)
        except AttributeError:
            if name == member:
                raise AttributeError(message) from None
            raise

    kind.__getattr__ = functools.wraps(otherwise)(find)


class _LastFinder:
    """It is asked only about modules that no other finder has."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        package, _, module = name.rpartition(".")
        message = _messages().get(package, {}).get(module)
        # `importlib.util.find_spec` comes here too, and is how libraries ask whether a module exists.
        if message and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(message, name=name)
