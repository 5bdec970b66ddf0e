"""What Lazuli takes from PyTorch by name is there in the installed version. `make test-versions` runs it on each."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest
import torch

import torch_xla
from torch_xla._internal.patches import kinds, table

PACKAGE = Path(torch_xla.__file__).parent
OF_TORCH = [
    (patch, target)
    for patch in table.PATCHES
    for target in patch.targets
    if patch.versions.include_installed and "::" not in target
    if target.partition(":")[0].partition(".")[0] == "torch"
]


@pytest.fixture(autouse=True)
def started(device):
    torch.empty(0, device=device)


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_patch_has_its_target():
    """Those that wait for an import pass over a missing one in silence."""
    assert [target for _, target in OF_TORCH if not exists(target)] == []


def mismatch(original, wrapper):
    """Why a call that is right for the original would not reach the wrapper as it was meant, if it would not."""
    try:
        theirs = inspect.signature(original).parameters.values()
    except ValueError:  # It is written in C.
        return None
    ours = list(inspect.signature(wrapper).parameters.values())[1:]
    kinds_of_ours = {each.kind for each in ours}
    named = [each for each in ours if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds_of_ours
    if any(each.kind == each.VAR_POSITIONAL for each in theirs):  # Its signature says nothing.
        return None
    positional = [each.name for each in theirs if each.kind <= each.POSITIONAL_OR_KEYWORD]
    own_positional = [each for each in named if each.kind <= each.POSITIONAL_OR_KEYWORD]
    for position, each in enumerate(own_positional):
        if each.name in positional and positional.index(each.name) != position:
            return f"{each.name} has moved: {positional}"
        if position >= len(positional) and each.default is each.empty:
            return f"{each.name} is gone: {positional}"
    if len(positional) > len(own_positional) and inspect.Parameter.VAR_POSITIONAL not in kinds_of_ours:
        return f"it takes {positional}"
    keywords = {each.name for each in theirs if each.kind == each.KEYWORD_ONLY}
    if not takes_any and (unknown := keywords - {each.name for each in named}):
        return f"it takes {unknown}"
    return None


def test_every_wrapper_takes_what_its_target_takes():
    found = {}
    for patch, target in OF_TORCH:
        if isinstance(patch, kinds.Wrap) and exists(target):
            original = pkgutil.resolve_name(target)
            if problem := mismatch(getattr(original, "fget", original), patch.wrapper):
                found[target] = problem
    assert found == {}


def test_a_parameter_that_moves_or_appears_is_noticed():
    def wrapper(original, a, b): ...

    assert mismatch(lambda a, b: None, wrapper) is None
    for changed in lambda b, a: None, lambda a: None, lambda a, b, c=1: None, lambda a, b, *, c=1: None:
        assert mismatch(changed, wrapper)


def names_of_torch(path):
    """Each dotted name that the file imports from PyTorch, or reaches from such an import."""
    tree = ast.parse(path.read_text())
    imported = {"torch": "torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "torch":
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            ours = [alias for alias in node.names if alias.name.partition(".")[0] == "torch"]
            imported |= {alias.asname or alias.name: alias.name for alias in ours}
    yield from imported.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            root, _, rest = ast.unparse(node).partition(".")
            if root in imported and rest.replace(".", "_").isidentifier():
                yield f"{imported[root]}.{rest}"


def test_every_private_name_in_the_source_exists():
    names = {name for path in PACKAGE.rglob("*.py") for name in names_of_torch(path) if "._" in name}
    assert len(names) > 100
    assert sorted(name for name in names if not exists(name)) == []
