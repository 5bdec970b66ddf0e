"""Makes `torch.compile` work on the device with its default backend, Inductor, which has no code generator for it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx


def compile_xla_graphs_here(
    compile_fx: Callable[..., Any],
    model_: fx.GraphModule,
    example_inputs_: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Inductor's modes and options are about its own kernels, so they mean nothing for such a graph."""
    # Only here, since Dynamo takes a second to import.
    from torch_xla._internal.dynamo import default_backend

    if default_backend.uses_the_device(model_, example_inputs_):
        return default_backend.compile_graph(model_, example_inputs_)
    return compile_fx(model_, example_inputs_, *args, **kwargs)
