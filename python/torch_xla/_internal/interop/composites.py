"""Turns what was recorded between marks into one `stablehlo.composite`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.interop import mlir
from torch_xla._internal.steps import step_hooks


def describe(name: str, attr: Mapping[str, Any] | None) -> str:
    if "." not in name:
        raise ValueError(f"a composite's name needs a namespace, as in 'my.{name}'")
    return f"name = {mlir.attribute(name)}" + (
        f", composite_attributes = {mlir.attribute(attr)}" if attr else ""
    )


def record(start: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor], description: str) -> list[Tensor]:
    """Returns the outputs' values once more, as the results of a composite of the records from `start` on."""
    function, others = _XLAC.capture(inputs, outputs, start, _XLAC.tape_position())
    body = mlir.import_module(_XLAC.export_function(function))
    attributes = f"{description}, decomposition = {body.main}"
    return _XLAC.record_foreign(
        "stablehlo.composite", [*inputs, *others], mlir.types_of(outputs), attributes, (), [body.declarations]
    )


@dataclasses.dataclass
class _Marked:
    """A composite whose tensors are marked one at a time. Each is kept by its position."""

    start: int
    inputs: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    outputs: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    # What the caller got for each output, and the handle of the value that it had then.
    given: dict[int, tuple[Tensor, list[int]]] = dataclasses.field(default_factory=dict)
    attr: dict[str, Any] = dataclasses.field(default_factory=dict)


_marked: dict[tuple[str, str], _Marked] = {}


def forget_marks() -> None:
    _marked.clear()


def mark_input(x: Tensor, name: str, position: int, id: str) -> Tensor:
    if forget_marks not in step_hooks.hooks:
        step_hooks.hooks.append(forget_marks)
    if (marked := _marked.get((name, id))) is None or marked.outputs or position in marked.inputs:
        marked = _marked[name, id] = _Marked(_XLAC.tape_position())
    marked.inputs[position] = x.clone()
    return x.clone()


def mark_output(x: Tensor, name: str, position: int, id: str, attr: Mapping[str, Any]) -> Tensor:
    """No output is known to be the last. So each makes the composite anew, and the earlier ones move to that."""
    if (marked := _marked.get((name, id))) is None:
        raise RuntimeError(f"mark_tensor: no input of {name} with the id {id!r} has been marked in this step")
    marked.attr.update(attr)
    marked.outputs[position], fresh = x.clone(), x.clone()
    marked.given[position] = fresh, _XLAC._get_tensors_handle([fresh])
    inputs, outputs = ([each[i] for i in sorted(each)] for each in (marked.inputs, marked.outputs))
    results = record(marked.start, inputs, outputs, describe(name, marked.attr))
    for i, result in zip(sorted(marked.outputs), results, strict=True):
        tensor, handle = marked.given[i]
        if handle == _XLAC._get_tensors_handle([tensor]):  # Otherwise the caller has written to it.
            tensor.data.copy_(result)
            marked.given[i] = tensor, _XLAC._get_tensors_handle([tensor])
    return fresh
