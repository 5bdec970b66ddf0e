"""Every call that docs/public_names.txt allows can be made, and what it leaves out has the same value."""

import ast
import inspect
import pkgutil
import runpy
from inspect import Parameter
from pathlib import Path

import pytest
import torch

import torch_xla.core.xla_builder as xb
from torch_xla.core.functions import SyncBatchNorm

MANUAL = runpy.run_path(Path(__file__).parents[1] / "docs" / "generate_api.py")
NAMES = MANUAL["public_names"]()
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD

# For these defaults ours is None, which has the same effect.
NONE_STANDS_FOR = {
    "sys.stdout",
    "default_partition",
    "dist.default_pg_timeout",
    "{'base_expression': 'v <= v_mean + (v_stddev * 2.0)'}",
}


def listed_parameters(text):
    """Each default is its source."""
    function = ast.parse(f"def listed{text}: ...")
    arguments = function.body[0].args
    for defaults in arguments.defaults, arguments.kw_defaults:
        defaults[:] = [default and ast.Constant(ast.unparse(default)) for default in defaults]
    exec(ast.unparse(function), scope := {})
    return list(inspect.signature(scope["listed"]).parameters.values())


def own_parameters(module, name):
    value = pkgutil.resolve_name(f"{module}:{name}")
    owner, _, member = name.partition(".")
    written = member and inspect.getattr_static(pkgutil.resolve_name(f"{module}:{owner}"), member)
    return list(inspect.signature(value).parameters.values())[1 if inspect.isfunction(written) else 0 :]


def is_same_default(source, ours):
    if source in NONE_STANDS_FOR:
        return ours is None
    if source.startswith("field(default_factory="):
        return repr(ours) == "<factory>"
    try:
        listed = ast.literal_eval(source)
    except ValueError:
        return getattr(ours, "__name__", None) == source.lstrip("_")
    if listed in ([], {}):  # A mutable default would be shared by all calls.
        return ours is None or (ours is not Parameter.empty and len(ours) == 0)
    return ours == listed and (ours is None) == (listed is None)


def differences(listed, ours):
    by_name = {each.name: each for each in ours}
    for position, each in enumerate(listed):
        own = by_name.get(each.name)
        if each.kind in VARIADIC:
            if all(other.kind != each.kind for other in ours):
                yield f"{each} is missing"
        elif own is None or own.kind not in (each.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{each.name} is missing"
        elif each.kind != Parameter.KEYWORD_ONLY and ours.index(own) != position:
            yield f"{each.name} is at another position"
        elif each.default is not Parameter.empty and not is_same_default(each.default, own.default):
            yield f"{each.name} has the default {own.default!r}, and not {each.default}"
    for own in ours:
        if (
            own.default is Parameter.empty
            and own.kind not in VARIADIC
            and own.name not in (x.name for x in listed)
        ):
            yield f"{own.name} is required"


@pytest.mark.parametrize("module", NAMES)
def test_what_works_has_the_listed_parameters(module):
    found = {
        name: list(differences(listed_parameters(text), own_parameters(module, name)))
        for name, text in NAMES[module].items()
        if text and MANUAL["exists"](module, name)
    }
    excused = {name for names, _ in MANUAL["exceptions"]("differs", module) for name in names}
    assert {name: ways for name, ways in found.items() if bool(ways) != (name in excused)} == {}


def test_parameters_that_a_signature_does_not_show_are_taken_by_their_listed_names(device):
    x, low, high = (xb.Op(torch.tensor(each).to(device)) for each in ([-1.0, 2.0, 5.0], 0.0, 3.0))
    assert (
        x.clamp(low, max_value=high).op.tolist() == x.max(other=low).min(other=high).op.tolist() == [0, 2, 3]
    )
    assert (x > low).select(false_value=low, true_value=x).op.tolist() == [0, 2, 5]
    with pytest.raises(TypeError, match="min_value"):
        x.clamp(low, min_value=high)
    signal, kernel = x.reshape([1, 1, 3]), xb.Op(torch.ones(1, 1, 3).to(device))
    summed = signal.conv_with_general_dimensions(kernel, [1], 0, 1, 1, 0, 0, 1, [2], [2], [2], "same")
    assert summed.op.tolist() == [[[1, 6, 7]]]
    normalized = SyncBatchNorm(1).to(device)(batch=torch.tensor([[1.0], [3.0]]).to(device))
    assert normalized.round().tolist() == [[-1], [1]]


@pytest.mark.parametrize(
    "ours, is_same",
    [
        (lambda a, b=1, *, c=None: None, True),
        (lambda a, b=1, c=(), d=2: None, True),
        (lambda b=1, a=0, *, c=None: None, False),
        (lambda a, b=2, *, c=None: None, False),
        (lambda a, b, *, c=None: None, False),
        (lambda x, b=1, *, c=None: None, False),
        (lambda a, *, b=1, c=None: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, c=None, d: None, False),
    ],
)
def test_names_order_and_defaults_all_count(ours, is_same):
    parameters = list(inspect.signature(ours).parameters.values())
    assert (list(differences(listed_parameters("(a, b=1, *, c=[])"), parameters)) == []) == is_same
