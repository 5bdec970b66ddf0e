"""The backend behind `torch.compile(backend="openxla")`. PyTorch imports it by this name."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from torch_xla import _XLAC
from torch_xla._internal.dynamo.nodes import devices_of
from torch_xla._internal.dynamo.stages import StagedGraph
from torch_xla._internal.dynamo.updates import partly_updated
from torch_xla._internal.tracing.structure import is_on_device
from torch_xla.experimental.dynamo_set_buffer_donor import _donated_positions, _give_up


def extract_compiled_graph(xla_model: fx.GraphModule, xla_args: Sequence[Any]) -> Callable[..., Any]:
    """Returns a function that gives the graph's results, for arguments on the same devices as these.

    It records the graph's operators once, and is then a single operator unless its sizes vary. Outside a step each
    call is a program of its own, so that the code around it never makes it compile again. A graph that has
    nothing on the device runs as it is.
    """
    devices = [argument.device for argument in xla_args if is_on_device(argument)]
    devices += (each for node in xla_model.graph.nodes for each in devices_of(node) if each.type == "xla")
    if not devices:
        return xla_model
    graph, donated = StagedGraph(xla_model, devices[0]), _donated_positions(xla_model.graph)
    updated = partly_updated(xla_model.graph)

    def run(*arguments: Any) -> Any:
        if _XLAC.in_step() or _XLAC.is_tracing():
            return graph(arguments)
        _XLAC.flush()
        results = graph(arguments)
        for i, j in updated:
            if is_on_device(arguments[i]) and not arguments[i].requires_grad:
                arguments[i].copy_(results[j])
        if donated:
            _give_up([arguments[i] for i in donated], results)
        _XLAC.flush()
        return results

    return run
