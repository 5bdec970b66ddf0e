"""Makes a kernel one operator, which `torch.compile` keeps whole. So its form is chosen when it is recorded."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def define(name: str, schema: str, kernel: Callable[..., Any], results_like: Callable[..., Any]) -> None:
    """`results_like` gives empty results, which like the kernel's are contiguous."""

    @functools.wraps(kernel)
    def below_autograd(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), torch._C._DisableAutocast():
            return kernel(*args, **kwargs)

    torch.library.define(name, schema)
    torch.library.impl(name, "CompositeExplicitAutograd", below_autograd)
    torch.library.register_fake(name, results_like)


def define_without_gradient(
    name: str, schema: str, kernel: Callable[..., Any], results_like: Callable[..., Any]
) -> None:
    """By default a result would ask for a gradient, and the backward pass would then only warn."""
    define(name, schema, kernel, results_like)
    torch.library.impl(name, "Autograd", torch.library.fallthrough_kernel)


def define_composite(name: str, schema: str, function: Callable[..., Any]) -> None:
    """For a function of other operators that Dynamo could not follow. Its gradient is theirs."""
    torch.library.define(name, schema)
    torch.library.impl(name, "CompositeImplicitAutograd", function)
