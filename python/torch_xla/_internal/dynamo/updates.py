"""Finds the inputs that a graph updates in part, as a step of decoding does its cache.

AOTAutograd writes to inputs only after their graph has run. Its program would then have to leave the old value intact,
and so copy all of it.
"""

from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput

aten = torch.ops.aten

_PARTIAL_WRITES = (aten.index_copy, aten.index_put, aten.scatter, aten.select_scatter, aten.slice_scatter)


def partly_updated(graph: fx.Graph) -> list[tuple[int, int]]:
    """The position of each such input, and that of the output which is its new value."""
    inputs = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
    output = graph.output_node()
    results: Any = output.args[0]
    pairs = []
    for position, meaning in enumerate(output.meta.get("desc", ())):
        if not isinstance(meaning, InputMutationAOTOutput):
            continue
        node = new = results[position]
        while getattr(node.target, "overloadpacket", None) in _PARTIAL_WRITES:
            node = node.args[0]
        if node is not new and node in inputs and node.meta.get("desc") == meaning.mutated_input:
            pairs.append((inputs[node], position))
    return pairs
