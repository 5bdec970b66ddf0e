"""Lists the public names of the installed torch_xla, and says where the present ones break with such a list."""

import ast
import enum
import importlib
import inspect
import pkgutil
import runpy
from inspect import Parameter
from pathlib import Path

import torch_xla

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_BY_KEYWORD = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
_VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
_SPECIAL_METHODS_OF_NO_CONCERN = {"__init__", "__new__", "__post_init__", "__getstate__", "__getnewargs__"}
_BASES_THAT_USERS_TEST_FOR = {"Function", "Linear", "Module", "Optimizer", "ProcessGroup", "Tensor"}
# Private by name, but other libraries use them.
_USED_BY_CLIENTS = {"torch_xla._internal.tpu": ["get_tpu_env", "num_available_devices"]}


def listing():
    """By `module:name`, with an entry for each member of a class too."""
    entries = {}
    for module, names in sorted(_public_names().items()):
        entries[module] = {}
        for name in sorted(names):
            value = getattr(importlib.import_module(module), name)
            entries[f"{module}:{name}"] = describe(value) | (
                {} if "_XLAC" in module else _pickled_path(value)
            )
            for member in _members(value) if inspect.isclass(value) and _is_ours(value) else ():
                entries[f"{module}:{name}.{member}"] = describe(getattr(value, member))
    return entries


def _public_names():
    root = Path(torch_xla.__file__).parent
    modules = {}
    for path in root.rglob("*.py"):
        parts = path.relative_to(root.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not any(part.startswith("_") for part in parts):
            modules[".".join(parts)] = set(_exported(ast.parse(path.read_text()), ".".join(parts)))
    manual = runpy.run_path(Path(__file__).parents[2] / "docs" / "generate_api.py")
    for module, names in manual["public_names"]().items():
        if module in modules:
            modules[module] |= {name for name in names if "." not in name and manual["exists"](module, name)}
    calls = {name for name in vars(torch_xla._XLAC) if name.startswith("_") and not name.startswith("__")}
    return modules | _USED_BY_CLIENTS | {"torch_xla._XLAC": {*calls, "OpSharding"}}


def _exported(tree, module):
    """What a module defines or imports on purpose, and not what it imports for its own use."""
    yield from getattr(importlib.import_module(module), "__all__", ())
    for node in tree.body:
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.AnnAssign(ast.Name(name)):
                names = [name]
            case ast.Assign(targets):
                names = [each.id for target in targets for each in ast.walk(target) if _is_assigned(each)]
            case ast.ImportFrom(source, [ast.alias("*")]):
                names = importlib.import_module(source).__all__
            case ast.ImportFrom(_, aliases):
                names = [alias.name for alias in aliases if alias.asname == alias.name]
            case _:
                names = []
        yield from (name for name in names if not name.startswith("_"))


def _is_assigned(node):
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def _is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] == "torch_xla"


def _members(kind):
    def is_public(name, value):
        if name.startswith("__"):
            is_written = inspect.isfunction(value) and value.__code__.co_filename.endswith(".py")
            return is_written and _is_ours(value) and name not in _SPECIAL_METHODS_OF_NO_CONCERN
        return not name.startswith("_") and hasattr(kind, name)

    own = (item for base in kind.__mro__ if _is_ours(base) for item in vars(base).items())
    return sorted({name for name, value in own if is_public(name, value)})


def _pickled_path(value):
    is_global = (inspect.isclass(value) or inspect.isfunction(value)) and "<" not in value.__qualname__
    if not (is_global and _is_ours(value)):
        return {}
    path = f"{value.__module__}:{value.__qualname__}"
    try:
        return {"pickled_as": path} if pkgutil.resolve_name(path) is value else {}
    except AttributeError:
        return {}


def describe(value):
    if isinstance(value, enum.Enum):
        return {"value": repr(value.value)}
    if type(value) in (int, float, str):  # A bool says what is supported, which may grow.
        return {} if value is torch_xla.__version__ else {"value": repr(value)}
    if not _is_ours(value) or not (inspect.isclass(value) or inspect.isroutine(value)):
        return {}
    entry = {}
    if inspect.isclass(value):
        entry["bases"] = [
            base.__name__
            for base in value.__mro__[1:-1]
            if base.__module__ == "builtins" or base.__name__ in _BASES_THAT_USERS_TEST_FOR
        ]
        if not any(_is_ours(base) and {"__init__", "__new__"} & vars(base).keys() for base in value.__mro__):
            return entry
        if issubclass(value, enum.Enum):
            return entry
    try:
        return entry | {"parameters": list(map(_parameter, inspect.signature(value).parameters.values()))}
    except ValueError:  # The extension's functions have none.
        return entry


def _parameter(parameter):
    default = parameter.default
    if default is Parameter.empty:
        return [parameter.name, parameter.kind.name]
    text = getattr(default, "__name__", None) or repr(default)
    return [parameter.name, parameter.kind.name, text.partition(" at 0x")[0]]


def breaks(name, old):
    """The ways in which a program that used the name as it was listed could now fail."""
    try:
        value = pkgutil.resolve_name(name) if ":" in name else importlib.import_module(name)
    except (ImportError, AttributeError):
        yield "it is gone"
        return
    new = describe(value)
    if "value" in old and new.get("value") != old["value"]:
        yield f"it was {old['value']}, and is {value!r}"
    for base in set(old.get("bases", ())) - set(new.get("bases", ())):
        yield f"it is no longer a {base}"
    if "parameters" in old:
        yield from parameter_breaks(old["parameters"], new.get("parameters", ()))
    if "pickled_as" in old:
        try:
            found = pkgutil.resolve_name(old["pickled_as"])
        except (ImportError, AttributeError):
            found = None
        if found is not value:
            yield f"pickles name it {old['pickled_as']}, which no longer leads to it"


def parameter_breaks(old, new):
    """Optional parameters may be added, and a required one may gain a default."""
    positional = [each for each in new if each[1] in _POSITIONAL]
    by_keyword = {each[0]: each for each in new if each[1] in _BY_KEYWORD}
    matched = []
    for index, (name, kind, *default) in enumerate(old):
        if kind in _VARIADIC:
            found = next((each for each in new if each[1] == kind), None)
            if kind == "VAR_POSITIONAL" and found and new.index(found) != index:
                found = None
        elif kind == "KEYWORD_ONLY":
            found = by_keyword.get(name)
        else:
            found = positional[index] if index < len(positional) else None
            if kind == "POSITIONAL_OR_KEYWORD" and found is not by_keyword.get(name):
                found = None
        if found is None:
            yield f"{name} is gone or has moved"
        elif default and found[2:] != default:
            yield f"the default of {name} is no longer {default[0]}"
        matched.append(found)
    for each in new:
        if each not in matched and len(each) == 2 and each[1] not in _VARIADIC:
            yield f"{each[0]} is new and has no default"
