"""`torch.ops.xla.dynamo_set_buffer_donor_(t, True)` lets a function under `torch.compile` reuse an input's memory.

`torch.compile` writes to a function's inputs only after its program, which therefore needs a second copy of a cache
that the function updates other than at indices or in slices. A donated input needs none. If the function does not
write to it, it has no contents afterwards, and raises when read. Elsewhere the operator only returns `t`: what nothing
holds is always donated.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from torch_xla import _XLAC
from torch_xla._internal.tracing.structure import is_on_device


def _donated_positions(graph: fx.Graph) -> list[int]:
    """Of the graph's inputs. The last word on each counts."""
    marks = graph.find_nodes(op="call_function", target=torch.ops.xla.mark_donor.default)
    chosen = {node.args[0]: node.args[1] for node in marks}
    return [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if chosen.get(node)]


def _give_up(tensors: Sequence[Any], results: Any) -> None:
    """Leaves their values to the recorded operators alone. A storage that more than the tensor sees is kept."""
    outputs = list(filter(is_on_device, tree_leaves(results)))
    kept = set(map(_XLAC._xla_get_tensor_id, outputs))
    donors = [
        x for x in tensors if is_on_device(x) and _is_whole(x) and _XLAC._xla_get_tensor_id(x) not in kept
    ]
    types = {(donor.shape, donor.dtype) for donor in donors if donor.dim() > 0}
    for output in outputs:
        if (output.shape, output.dtype) in types and _is_whole(output) and _XLAC.is_pending(output):
            # It may be a view of a value of another shape, which could not take a donor's place.
            output.data.copy_(torch.cat([output.detach()]))
    for donor in donors:
        _XLAC.make_placeholder(donor)


def _is_whole(tensor: Tensor) -> bool:
    is_dense: bool = torch.ops.aten.is_non_overlapping_and_dense(tensor)
    return is_dense and tensor.nbytes == tensor.untyped_storage().nbytes()


def _mark_and_return(t: Tensor, should_donate: bool) -> Tensor:
    torch.ops.xla.mark_donor(t, should_donate)
    return t


# An operator that a graph keeps cannot return its own input, so the one that users call is made of another. That one
# is read from the graph, and need not run.
torch.library.define("xla::mark_donor", "(Tensor t, bool should_donate) -> ()")
torch.library.impl("xla::mark_donor", "CompositeExplicitAutograd", lambda *_: None)
torch.fx.node.has_side_effect(torch.ops.xla.mark_donor.default)

# The last argument is spelled as in torch_xla's schema.
torch.library.define("xla::dynamo_set_buffer_donor_", "(Tensor t, bool should_donoate) -> Tensor")
torch.library.impl("xla::dynamo_set_buffer_donor_", "CompositeImplicitAutograd", _mark_and_return)
torch.fx.node.has_side_effect(torch.ops.xla.dynamo_set_buffer_donor_)
torch.fx.node.has_side_effect(torch.ops.xla.dynamo_set_buffer_donor_.default)
