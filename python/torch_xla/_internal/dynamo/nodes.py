"""What can be told of an FX graph's nodes before they run."""

import copy
import operator

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._pytree import tree_leaves

# Any other operator may do what a trace would not repeat, such as read Python's state.
_TRACED_NAMESPACES = ("aten", "prims", "_c10d_functional", "lazuli", "xla")
# The second must reach the tensor itself, and not its proxy.
_NEVER_TRACED = ("aten::_print", "xla::mark_sharding_in_place")
_SEE_THE_STORAGE = ("aten::as_strided", "aten::sym_storage_offset", "aten::sym_stride")


def in_running_order(graph: fx.Graph) -> list[fx.Node]:
    """A copy's nodes. Work on the host's values comes first, so that it does not split the device's."""
    graph = copy.deepcopy(graph)
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        _drop_token(node)
    early: dict[fx.Node, None] = {}
    for node in graph.nodes:
        is_on_host = "val" in node.meta and not any(device.type == "xla" for device in devices_of(node))
        can_move = is_on_host and not (node.is_impure() or _is_opaque(node))
        if node.op in ("placeholder", "get_attr") or (
            can_move and all(x in early for x in node.all_input_nodes)
        ):
            early[node] = None
    return sorted(graph.nodes, key=lambda node: (node.op != "placeholder", node not in early))


def _drop_token(node: fx.Node) -> None:
    """The nodes run in order and none is dropped, which is all that the token is for."""
    token, target, *arguments = node.args
    assert isinstance(token, fx.Node) and isinstance(target, OpOverload)
    is_tuple = len(target._schema.returns) > 1
    node.target, node.args = target, tuple(arguments)
    node.meta["val"] = node.meta["val"][1:] if is_tuple else node.meta["val"][1]
    for user in list(node.users):
        if (index := user.args[1]) and is_tuple:
            user.update_arg(1, index - 1)  # type: ignore[operator]
        else:
            user.replace_all_uses_with(node if index else token)
            node.graph.erase_node(user)


def devices_of(node: fx.Node) -> list[torch.device]:
    """Those of its results. AOTAutograd's graphs know them, and others give none."""
    return [value.device for value in tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def dynamic_dims(node: fx.Node) -> list[int]:
    value = node.meta.get("val")
    sizes = value.shape if isinstance(value, torch.Tensor) else ()
    return [dim for dim, size in enumerate(sizes) if isinstance(size, torch.SymInt)]


def can_be_traced(node: fx.Node, device: torch.device) -> bool:
    """Its inputs may be on the CPU, and are then sent to the device."""
    read = [each for source in node.all_input_nodes for each in devices_of(source) if each.type != "cpu"]
    return node.op != "get_attr" and not _is_opaque(node) and {*devices_of(node), *read} <= {device}


def _is_opaque(node: fx.Node) -> bool:
    if isinstance(node.target, HigherOrderOperator):
        return node.target is not torch.ops.higher_order.while_loop
    if not isinstance(node.target, OpOverload):
        return False
    return node.target.namespace not in _TRACED_NAMESPACES or node.target.name() in _NEVER_TRACED


def item_source(node: fx.Node) -> fx.Node | None:
    """The node that this one picks a result of."""
    source = node.args[0] if node.target is operator.getitem else None
    return source if isinstance(source, fx.Node) else None


def is_view(node: fx.Node) -> bool:
    target = (item_source(node) or node).target
    return isinstance(target, OpOverload) and target.namespace in ("aten", "prims") and target.is_view


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def sees_the_storage(node: fx.Node) -> bool:
    """Whether the result depends on where in its storage the first argument lies."""
    return isinstance(node.target, OpOverload) and node.target.name().startswith(_SEE_THE_STORAGE)
