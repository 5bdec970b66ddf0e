"""Policies that pick the submodules to be sharded on their own.

A policy is asked twice about a module: with `recurse=True` whether to look at its children, and then with
`recurse=False` whether to wrap it. `unwrapped_params` counts its elements that are not in a wrapped child.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    """Wraps every submodule."""
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    """Wraps the submodules for which `lambda_fn` is true."""
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    transformer_layer_cls: Collection[type[nn.Module]],
) -> bool:
    """Wraps the instances of these classes."""
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: int = 100_000_000,
    force_leaf_modules: Collection[type[nn.Module]] | None = None,
    exclude_wrap_modules: Collection[type[nn.Module]] | None = None,
) -> bool:
    """Wraps the submodules of at least `min_num_params` elements.

    It does not look inside `force_leaf_modules`, and does not wrap `exclude_wrap_modules`.
    """
    if recurse:
        exceptions = _READS_CHILDREN if force_leaf_modules is None else force_leaf_modules
    else:
        exceptions = _NEVER_CALLED if exclude_wrap_modules is None else exclude_wrap_modules
    return unwrapped_params >= min_num_params and not isinstance(module, tuple(exceptions))


# A wrapper gathers parameters when it is called, which these modules, or their children, never are.
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_READS_CHILDREN = (nn.MultiheadAttention,)


def recursive_wrap(
    module: nn.Module,
    auto_wrap_policy: Callable[..., bool],
    wrapper_cls: Callable[..., nn.Module],
    ignored_modules: Collection[nn.Module],
    ignored_params: Collection[nn.Parameter],
    only_wrap_children: bool = False,
    **kwargs: Any,
) -> tuple[nn.Module, int]:
    """Wraps what the policy picks, innermost first. Returns the module or its wrapper, and the elements wrapped."""
    ignored = {id(parameter) for parameter in ignored_params}
    total = sum(parameter.numel() for parameter in module.parameters() if id(parameter) not in ignored)
    wrapped = 0
    if not isinstance(module, _READS_CHILDREN) and auto_wrap_policy(
        module=module, recurse=True, unwrapped_params=total
    ):
        for name, child in module.named_children():
            if child not in ignored_modules:
                child, count = recursive_wrap(
                    child, auto_wrap_policy, wrapper_cls, ignored_modules, ignored_params, **kwargs
                )
                setattr(module, name, child)
                wrapped += count
    may_wrap = not only_wrap_children and not isinstance(module, _NEVER_CALLED)
    if may_wrap and auto_wrap_policy(module=module, recurse=False, unwrapped_params=total - wrapped):
        return wrapper_cls(module, **kwargs), total
    return module, wrapped
