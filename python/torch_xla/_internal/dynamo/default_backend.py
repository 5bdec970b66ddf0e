"""What serves `torch.compile` on the device when no backend is named.

Such calls are often a library's own, around one small function, as torchao's are around each parameter's update. So
unlike `openxla` it launches nothing: each call is one operator of the step that it is in.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.utils._pytree import tree_leaves

from torch_xla._internal.dynamo.stages import StagedGraph


def _devices(module: fx.GraphModule, inputs: Sequence[Any]) -> list[torch.device]:
    """Dynamo's graphs call a node's value `example_value`, and AOTAutograd's `val`."""
    values = [inputs, [node.meta.get("example_value", node.meta.get("val")) for node in module.graph.nodes]]
    return [x.device for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.device.type == "xla"]


def uses_the_device(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    return bool(_devices(module, inputs))


def _stage(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    if not (devices := _devices(module, inputs)):
        return make_boxed_func(module)
    graph = StagedGraph(module, devices[0])
    return make_boxed_func(lambda *arguments: graph(arguments))


compile_graph = aot_autograd(fw_compiler=_stage)
