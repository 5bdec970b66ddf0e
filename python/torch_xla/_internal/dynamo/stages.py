"""Runs an FX graph as a few stages. Most graphs are one stage, which is traced once and is then one operator."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_xla import _XLAC
from torch_xla._internal.device import device_module, varying_sizes
from torch_xla._internal.dynamo import nodes as node_facts
from torch_xla._internal.tracing.cache import TraceCache
from torch_xla._internal.tracing.structure import is_on_device

_Values = dict[fx.Node, Any]
_MOST_TRACED_SIZES = 2  # Such as one for training and one for evaluation.


class _UntraceableError(Exception):
    def __init__(self, node: fx.Node) -> None:
        self.node = node


class _Stage:
    """Runs its nodes one by one."""

    def __init__(self, interpreter: fx.Interpreter, nodes: list[fx.Node]) -> None:
        self._interpreter = interpreter
        self.nodes = nodes

    def _run_node(self, node: fx.Node, values: _Values) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = getattr(self._interpreter, node.op)(node.target, args, kwargs)
        return values[node]

    def run(self, values: _Values) -> None:
        for node in self.nodes:
            result = self._run_node(node, values)
            if node.op == "get_attr" or node_facts.item_source(node) or node_facts.is_view(node):
                continue
            if any(map(is_on_device, tree_leaves([result, *(values[x] for x in node.all_input_nodes)]))):
                _XLAC.count("DynamoUntracedOp")


class _TracedStage(_Stage):
    """The views among its results are taken afterwards, so that they share memory as they would uncompiled."""

    def __init__(self, interpreter: fx.Interpreter, nodes: list[fx.Node], device: torch.device) -> None:
        super().__init__(interpreter, nodes)
        self._device = device
        self._cache = TraceCache()
        self._traced_sizes: list[list[int]] = []
        self._is_padded = False
        inside = set(nodes)
        wanted = {node for node in nodes if not inside.issuperset(node.users)}
        for node in reversed(nodes):
            if node in wanted and node_facts.is_view(node):
                wanted.update(node.all_input_nodes)
        self._views = [node for node in nodes if node in wanted and node_facts.is_view(node)]
        self._results = [node for node in nodes if node in wanted and not node_facts.is_view(node)]
        self.outputs = [*self._results, *self._views]
        self._inputs = list(
            dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
        )
        self._dynamic_dims = [
            (i, dim) for i, node in enumerate(self._inputs) for dim in node_facts.dynamic_dims(node)
        ]
        # In a trace, a CPU tensor's value would be fixed.
        self._on_host = [
            i for i, node in enumerate(self._inputs) if torch.device("cpu") in node_facts.devices_of(node)
        ]

    def run(self, values: _Values) -> None:
        inputs = [values[node] for node in self._inputs]
        for i in self._on_host:
            inputs[i] = tree_map_only(Tensor, lambda tensor: tensor.to(self._device), inputs[i])
        with device_module.device(self._device):
            results = (
                self._record(inputs) if self._sizes_vary(inputs) else self._cache.call(self._trace, inputs)
            )
        values.update(zip(self._results, results, strict=True))
        for node in self._views:
            self._run_node(node, values)

    def _sizes_vary(self, inputs: list[Any]) -> bool:
        """A traced call cannot be padded, so only a few sizes of dynamic dimensions are traced, and no marked ones."""
        if not self._dynamic_dims or _XLAC.is_tracing():
            return False
        tensors = [inputs[i] for i, _ in self._dynamic_dims]
        sizes = [inputs[i].size(dim) for i, dim in self._dynamic_dims]
        if sizes in self._traced_sizes:
            return False
        self._is_padded = (
            self._is_padded
            or len(self._traced_sizes) == _MOST_TRACED_SIZES
            or any(_XLAC.has_cell(x) and _XLAC.is_varying(x) for x in tensors)
        )
        if not self._is_padded:
            self._traced_sizes.append(sizes)
            return False
        for (i, dim), *seen in zip(self._dynamic_dims, sizes, *self._traced_sizes, strict=True):
            if len(set(seen)) > 1:
                varying_sizes.mark(inputs[i], dim)
        return True

    def _record(self, inputs: list[Any]) -> list[Any]:
        values = dict(zip(self._inputs, inputs, strict=True))
        for node in self.nodes:
            self._run_node(node, values)
        return [values[node] for node in self._results]

    def _trace(self, inputs: list[Any]) -> list[Any]:
        _XLAC.count("DynamoExtractCompiledGraph")
        values = dict(zip(self._inputs, inputs, strict=True))
        given = {_XLAC._xla_get_tensor_id(x) for x in tree_leaves(inputs) if is_on_device(x)}
        for node in self.nodes:
            if node_facts.sees_the_storage(node) and _XLAC._xla_get_tensor_id(values[node.args[0]]) in given:  # type: ignore[index]
                raise _UntraceableError(node)
            try:
                result = self._run_node(node, values)
            except _XLAC.PlaceholderError:
                raise _UntraceableError(node) from None
            if any(isinstance(x, Tensor) and x.device != self._device for x in tree_leaves(result)):
                raise _UntraceableError(node)
        return [values[node] for node in self._results]


class StagedGraph:
    """A node that turns out to need its operands' data ends its stage, and from then on runs by itself."""

    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        self._interpreter, self._device = fx.Interpreter(module, garbage_collect_values=False), device
        *ordered, self._output = node_facts.in_running_order(module.graph)
        self._inputs = [node for node in ordered if node.op == "placeholder"]
        self._nodes = ordered[len(self._inputs) :]
        self._untraced = {node for node in self._nodes if not node_facts.can_be_traced(node, device)}
        self._last_user = {x: node for node in (*self._nodes, self._output) for x in node.all_input_nodes}
        # By the position of their first node, and with the values that are not needed after them.
        self._stages: dict[int, tuple[_Stage, list[fx.Node]]] = {}

    def __call__(self, arguments: Sequence[Any]) -> Any:
        values = dict(zip(self._inputs, arguments, strict=True))
        position = 0
        while position < len(self._nodes):
            stage, finished = self._stages.get(position) or self._make_stage(position)
            try:
                stage.run(values)
            except _UntraceableError as error:
                self._untraced.add(error.node)
                self._stages.pop(position, None)
                continue
            for node in finished:
                values.pop(node, None)
            position += len(stage.nodes)
        return _plain(fx.node.map_arg(self._output.args[0], values.__getitem__))

    def _is_traced(self, node: fx.Node) -> bool:
        return node not in self._untraced and node_facts.item_source(node) not in self._untraced

    def _make_stage(self, position: int) -> tuple[_Stage, list[fx.Node]]:
        is_traced, run = next(itertools.groupby(self._nodes[position:], self._is_traced))
        nodes = list(run)
        # Views and arithmetic on sizes record nothing, so a call would gain nothing.
        records = [x for x in nodes if not node_facts.is_view(x) and not node_facts.is_number(x)]
        stage = (
            _TracedStage(self._interpreter, nodes, self._device)
            if is_traced and records
            else _Stage(self._interpreter, nodes)
        )
        inside = set(nodes)
        kept = stage.outputs if isinstance(stage, _TracedStage) else nodes
        touched = {*kept, *(x for node in nodes for x in node.all_input_nodes if x not in inside)}
        self._stages[position] = stage, [x for x in touched if self._last_user.get(x, x) in inside]
        return self._stages[position]


def _plain(result: Any) -> Any:
    """FX's lists are immutable, and AOTAutograd's wrappers edit what they are given."""
    return list(result) if isinstance(result, list) else result
