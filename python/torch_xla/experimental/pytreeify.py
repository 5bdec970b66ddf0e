"""Autograd functions whose arguments and results are nested."""

from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

_Function = TypeVar("_Function", bound=type[torch.autograd.Function])


def pytreeify(cls: _Function) -> _Function:
    """Decorates an autograd function, so that tensors inside its lists, tuples and dicts have gradients.

    `backward` gets the gradients nested as the result was, and a tuple's as separate arguments. It returns them
    nested as the arguments were, where one `None` may stand for a whole argument.
    """
    if not (isinstance(cls, type) and issubclass(cls, torch.autograd.Function)):
        raise TypeError(f"pytreeify: expected a subclass of torch.autograd.Function, but got {cls!r}")

    class Flat(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, specs: list[Any], *leaves: Any) -> tuple[Any, ...]:
            results, spec = tree_flatten(cls.forward(ctx, *tree_unflatten(leaves, specs[0])))
            specs.append(spec)
            ctx.pytree_specs = specs
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *leaves: Any) -> tuple[Any, ...]:
            arguments, result = ctx.pytree_specs
            given = tree_unflatten(leaves, result)
            grads = cls.backward(ctx, *(given if isinstance(given, tuple) else (given,)))
            grads = grads if isinstance(grads, tuple) else (grads,)
            flat: list[Any] = []
            try:
                for spec, grad in zip(arguments.children(), grads, strict=True):
                    flat += [None] * spec.num_leaves if grad is None else spec.flatten_up_to(grad)
            except ValueError as error:
                raise RuntimeError(
                    f"{cls.__name__}.backward must nest its gradients as the arguments of forward were: {error}"
                ) from None
            return None, *flat

    def apply(*arguments: Any) -> Any:
        leaves, spec = tree_flatten(arguments)
        specs = [spec]
        results = Flat.apply(specs, *leaves)
        return tree_unflatten(results, specs[1])

    cls.apply = staticmethod(apply)  # type: ignore[method-assign]
    return cls
